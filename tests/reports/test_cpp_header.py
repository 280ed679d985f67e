import random
import re
from dataclasses import dataclass, replace
from typing import ClassVar

import pytest

from gemmtune.db import best_config
from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.problem import MAX_SIDE, Config, Device, Environment, Key
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.reports import export
from gemmtune.reports.cpp_header import to_cpp
from tests.reports.cpp import compile_and_run, documented
from tests.reports.entries import publish, ranges
from tests.samples import H200, KEY, SMALL, entry

ANSWERER = """
#include "table.h"
#include "table.h"
#include <cstdio>
void answer(long long m, long long n, long long k) {
  const auto choice = a::b::lookup(m, n, k);
  std::printf("%s %d\\n", choice ? choice.instance : "miss", choice.kbatch);
}
"""
ASKER = """
#include "table.h"
#include <cstdio>
static_assert(a::b::lookup(1, 128, 256) && !a::b::lookup(1, 2, 3) && a::b::lookup(1, 2, 3).instance == nullptr);
void answer(long long m, long long n, long long k);
int main() {
  for (long long m, n, k; std::scanf("%lld %lld %lld", &m, &n, &k) == 3;) answer(m, n, k);
}
"""
HOSTILE = [
    '"}}; int broken = ; //',
    "*/ broken /*",
    "ends in a backslash\\",
    "trigraph??/",
    "line\n#error broken\r#error broken",
    '\\"\x017\x7f\x0c',
    "é\u2028\u202e漢",
    "{{ 7 * 7 }} {% raw %} %s",
]


@dataclass(frozen=True)
class OtherKey(Key):
    op: ClassVar[str] = "other"
    groups: str = "4096x1024,512x512"
    batch: int = 3
    transposed: bool = True

    def weight_bytes(self):
        return self.n * self.k


@pytest.fixture
def db(tmp_path):
    return tmp_path / "gemmtune.db"


def random_entry(rng, n, k):
    starts = {1, *(rng.randint(2, 2 ** rng.randint(1, 14)) for _ in range(rng.choice([0, 3, 40])))}
    rows = ((m, Config(f"tile-{n}-{k}-{m}", rng.randint(1, 64))) for m in sorted(starts))
    return ranges(*rows, key=Int4Key(n, k))


def test_the_header_agrees_with_python_at_every_boundary_and_at_random_points(db, tmp_path):
    rng, sides = random.Random(0), (128, 256, 8192, 29696, MAX_SIDE)
    shapes = [(n, k) for n in sides for k in sides if n != k]
    entries = {shape: random_entry(rng, *shape) for shape in shapes}
    entries[8192, 256] = ranges((1, SMALL), (MAX_M, Config("last", 3)), key=Int4Key(8192, 256))
    publish(db, *entries.values())
    export(tmp_path / "table.h", db, namespace="a::b")

    edges = [(row.m_min + step, *shape) for shape, each in entries.items() for row in each.rows for step in (-1, 0, 1)]
    extremes = [(m, *shape) for shape in shapes for m in (-1, -(2**63), 2**31, 2**32 + 1, 2**63 - 1)]
    beside = [(1, n + dn, k + dk) for n, k in shapes for dn in (-1, 0, 1, 2**32) for dk in (-1, 0, 1, 2**32)]
    scattered = [(rng.randint(0, 2 ** rng.randint(1, 15)), *rng.choices(sides, k=2)) for _ in range(100_000)]
    points = [*edges, *extremes, *beside, *scattered]
    answers = compile_and_run(tmp_path, ANSWERER, ASKER, given="\n".join("{} {} {}".format(*each) for each in points))

    configs = (entries[n, k].row(m).config if (n, k) in entries and m >= 0 else Config("miss") for m, n, k in points)
    assert answers == [f"{each.instance} {each.kbatch}" for each in configs]
    for point, answer in rng.sample(list(zip(edges, answers, strict=False)), 30):
        assert answer == "{0.instance} {0.kbatch}".format(best_config(*point, db=db))


def test_text_from_the_database_stays_text(db, tmp_path):
    main = ["#include <cstdio>", "int main() {"]
    for number, text in enumerate(HOSTILE):
        path = db.with_name(f"{number}.db")
        device = Environment(Device(text, text, 1), text, text, text)
        publish(path, replace(entry(small=Config(text)), environment=device))
        assert export(tmp_path / f"{number}.h", path, namespace=f"n{number}").isascii()
        main.insert(0, f'#include "{number}.h"')
        main.append(
            f'for (auto* c = n{number}::lookup(1, 8192, 8192).instance; *c; ++c) std::printf("%02x", *c & 255);'
        )
        main.append('std::puts("");')
    assert compile_and_run(tmp_path, "\n".join([*main, "}"])) == [text.encode().hex() for text in HOSTILE]


def test_any_operations_fields_are_described_and_stay_text(tmp_path):
    keys = [OtherKey(8, 8), *(OtherKey(n, 1, text) for n, text in enumerate(HOSTILE, 1))]
    header = to_cpp(Table(map(entry, keys)))
    assert "// other 8x8 groups=4096x1024,512x512 batch=3 transposed=True on" in header
    (tmp_path / "table.h").write_text(header)
    main = '#include "table.h"\n#include <cstdio>\nint main() { std::puts(gemmtune::lookup(16, 8, 8).instance); }'
    assert compile_and_run(tmp_path, main) == [SMALL.instance]


def test_the_header_includes_nothing_and_says_what_was_measured_where():
    header = to_cpp(Table([entry()]))
    assert not re.search("#include|GEMMTUNE_CK", header)
    for fact in (str(KEY), "NVIDIA H100 80GB HBM3", "driver 580; NVRTC 13.0", "14.5 us at M=16", "M=17+: not measured"):
        assert fact in header


def test_the_documented_program_prints_the_choice(db, tmp_path):
    publish(db, ranges((1, Config("below")), (17, Config("own", 8)), key=Int4Key(1024, 1024)))
    export(tmp_path / "tuned.h", db, "cpp", namespace="engine::tuned")
    assert compile_and_run(tmp_path, *documented("cpp.md")) == ["own with KBatch 8"]


def test_two_tables_in_one_namespace_do_not_compile(tmp_path):
    for name, each in (("a.h", entry()), ("b.h", entry(small=Config("another")))):
        (tmp_path / name).write_text(to_cpp(Table([each])))
    with pytest.raises(AssertionError, match="redefinition"):
        compile_and_run(tmp_path, '#include "a.h"\n#include "b.h"\nint main() {}')


@pytest.mark.parametrize(
    ("other", "message", "selector"),
    [
        (entry(replace(KEY, dtype="bf16")), "several answers.*dtype=bf16", {"dtype": "fp16"}),
        (entry(Int4Key(128, 128), H200), "one device; .*H100.*; NVIDIA H200", {"device": "H100"}),
        (entry(CkKey(256, 256)), "one op; .*ck; int4", {"op": "int4"}),
    ],
)
def test_what_sizes_cannot_tell_apart_must_be_selected(db, other, message, selector):
    publish(db, entry(), other)
    with pytest.raises(InputError, match=message):
        export(db=db, format="cpp")
    assert export(db=db, format="cpp", **selector) == to_cpp(Table([entry()]))


@pytest.mark.parametrize(
    "namespace", ["", "1a", "a b", "a::", "::a", "a\n", "a{}", "int", "a::std", "_A", "é", "a" * 201]
)
def test_a_bad_namespace_is_refused(namespace):
    with pytest.raises(InputError, match="namespace"):
        to_cpp(Table([entry()]), namespace)


def test_a_refusal_leaves_the_old_file(db, tmp_path):
    publish(db, entry(CkKey(256, 256)))
    for name, message in (("table.h", "not one of rtp-llm's instances"), ("table.json", "only the format cpp")):
        (tmp_path / name).write_text("old")
        with pytest.raises(InputError, match=message):
            export(tmp_path / name, db, namespace="engine")
        assert (tmp_path / name).read_text() == "old"
