import functools
import itertools
import sys

import numpy as np
import pytest
import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.registry import make_key
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.kernels.cuda.devices import describe
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.ops.tunable import loading
from gemmtune.tuner.measure.samples import try_declarations
from tests.kernels.ops.tunable.kernels import CPU, declare, mark, marked

pytestmark = pytest.mark.usefixtures("declarations")
KERNEL = """
import torch
from gemmtune.kernels import tunable
from tests.kernels.ops.tunable.kernels import USUAL
from neighbour import SCALE, product

@tunable(**USUAL | {"space": {"BLOCK": [1, 2]}}, sources="loop.cu")
def scaled(x, w, *, BLOCK):
    return product(x, w) * SCALE
"""


def key(op="marked", **fields):
    return make_key(op, {"n": 8, "k": 16, **fields})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"space": {}}, "space must be a dict of lists"),
        ({"space": {"BLOCK": 16, "kbatch": [1]}}, r"give BLOCK a list of values, such as \[16\]"),
        ({"space": {"BLOCK": [], "kbatch": [1]}}, "give BLOCK from 1 to"),
        ({"space": {"BLOCK": itertools.count(), "kbatch": [1]}}, "give BLOCK from 1 to"),
        ({"space": {"BLOKC": [1], "kbatch": [1]}}, "space has BLOKC, .* did you mean BLOCK"),
        ({"space": {"BLOCK": [1]}}, "needs kbatch, which space does not give"),
        ({"space": [{"BLOCK": 1, "kbatch": 1}, {"BLOCK": 2}]}, "needs kbatch"),
        ({"space": {"BLOCK": [torch.half], "kbatch": [1]}}, "a table cannot hold BLOCK=torch.float16"),
        ({"space": {"BLOCK": [1], "kbatch": [0]}}, "kbatch must be a whole number from 1"),
        ({"space": [1, 2]}, "a config must be a dict or a triton.Config, not 1"),
        ({"default": {"BLOCK": 3, "kbatch": 1}}, "default is not in space; see BLOCK"),
        ({"default": {"BLOCK": 1}}, "default is not in space; see kbatch"),
        ({"inputs": lambda m, n, k: ()}, r"inputs must take \(m, n, k, device\)"),
        ({"valid": lambda config: True}, r"valid must take \(config, n, k\)"),
        ({"reference": None}, "reference must be a function"),
        ({"tolerance": 5}, "tolerance is a share"),
        ({"fields": {"m": 1}}, "field cannot be called 'm'"),
        ({"fields": {"alpha": 0.5}}, "the field alpha must be a whole number"),
        ({"sources": "absent.cu"}, "absent.cu, which is not a file"),
        ({"name": "int4"}, "one of gemmtune's own operations"),
        ({"name": "a/b"}, "a kernel's name has"),
        ({"function": functools.partial(marked)}, "has no name"),
    ],
)
def test_a_mistake_is_named_where_the_kernel_is_declared(changes, message):
    with pytest.raises(InputError, match=message):
        declare(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": lambda m, n, k, device: 1 / 0}, "inputs raised ZeroDivisionError"),
        ({"inputs": lambda m, n, k, device: (torch.ones(m, k), torch.ones(k, n))}, "reads as marked 16x8"),
        ({"inputs": lambda m, n, k, device: torch.ones(m, k, device="meta")}, "made tensors on meta"),
        ({"sizes": lambda x, w: w.shape}, r"sizes must return \(m, n, k\)"),
        ({"reference": lambda x, w: x @ w}, "reference raised RuntimeError"),
        ({"reference": lambda x, w: None}, "must return a tensor"),
        ({"reference": lambda x, w: x / 0}, "is not finite"),
        ({"valid": lambda config, n, k: False}, "valid refuses every config for marked 8x16"),
        ({"valid": lambda config, n, k: config["BLOCK_N"]}, "valid raised KeyError: 'BLOCK_N'"),
        ({"default": lambda m, n, k: {"BLOCK": 7, "kbatch": 1}}, "not in its space"),
        ({"function": lambda x, *, BLOCK, kbatch: x, "name": "marked"}, "cannot take the arguments"),
    ],
)
def test_a_mistake_in_a_declared_function_is_named_before_any_work(changes, message):
    declare(**changes)
    with pytest.raises(InputError, match=message):
        try_declarations([Problem(key(), 3)], ["cpu"])


def test_only_valid_combinations_are_candidates():
    declare(
        space={"BLOCK": np.array([1, 2, 3]), "kbatch": {4, 1}}, valid=lambda c, n, k: c["BLOCK"] * c["kbatch"] in (2, 4)
    )
    assert set(catalog.candidates(Problem(key(), 1), describe(CPU))) == {
        Config("BLOCK=1,kbatch", 4),
        Config("BLOCK=2,kbatch", 1),
    }
    assert catalog.why_not(Config("BLOCK=1,kbatch", 2), key(), describe(CPU)) == "its KBatch must be one of [4]"


def test_a_space_may_list_tritons_configs():
    triton = pytest.importorskip("triton")
    space = [triton.Config({"BLOCK": 3}, num_warps=8, num_stages=2), triton.Config({"BLOCK": 5})]
    kernel = declare(
        lambda x, w, *, BLOCK, num_warps, num_stages: (BLOCK, num_warps, num_stages), space=space, name="t"
    )
    assert kernel(torch.ones(1, 16), torch.ones(8, 16)) == (3, 8, 2)


def test_a_space_of_a_billion_is_never_listed():
    asked = []
    kernel = declare(
        lambda x, w, **params: x @ w.T + params["a"],
        name="huge",
        space={name: range(1000) for name in "abc"},
        valid=lambda config, n, k: asked.append(config) or config["a"] % 100 == 7,
    )
    assert mark(kernel, 1) % 100 == 7
    space = catalog.parameter_space(key("huge"), describe(CPU))
    assert space.config({"a": 1, "b": 2, "c": 3}) is None
    assert catalog.why_not(space.config({"a": 907, "b": 2, "c": 3}), key("huge"), describe(CPU)) is None
    assert len(asked) < 10_000


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "kernel.py").write_text(KERNEL)
    (tmp_path / "neighbour.py").write_text("SCALE = 1\ndef product(x, w):\n    return x @ w.T\n")
    (tmp_path / "loop.cu").write_text("// 1")
    (tmp_path / "unrelated.py").write_text("")
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    sys.modules.pop("neighbour", None)


@pytest.mark.parametrize(
    ("name", "is_stale"), [("kernel.py", 1), ("neighbour.py", 1), ("loop.cu", 1), ("unrelated.py", 0)]
)
def test_the_source_hash_covers_what_the_kernel_is_made_of(folder, name, is_stale):
    declared = loading.load("kernel.py:scaled")
    before = declared.source_hash
    (folder / name).write_text((folder / name).read_text() + "\n# edited\n")
    del declared.__dict__["source_hash"]
    assert (declared.source_hash != before) == is_stale


def test_the_source_hash_covers_the_space_but_not_its_order():
    spaces = [{"BLOCK": [1], "kbatch": [1]}, {"kbatch": [1], "BLOCK": [1]}, {"BLOCK": [1, 2], "kbatch": [1]}]
    first, reordered, wider = (declare(space=space).declaration.source_hash for space in spaces)
    assert first == reordered != wider


@pytest.mark.parametrize("text", ["kernel.py:scaled", "kernel.py", " ./kernel.py:scaled "])
def test_a_kernel_is_named_by_its_file(folder, text):
    assert loading.load(text).name == "scaled"


@pytest.mark.parametrize(
    ("text", "content", "message"),
    [
        ("absent.py:f", "", "there is no file"),
        ("kernel.py:scaeld", KERNEL, "has no scaeld; after the colon, name one of scaled"),
        ("kernel.py:product", KERNEL, "not decorated with @tunable"),
        ("kernel.py", "", "has no @tunable function"),
        ("kernel.py:f", "\n\n1 / 0", "cannot be imported, at line 3: ZeroDivisionError"),
        ("kernel.py:f", "def f(:", "cannot be imported: SyntaxError"),
        ("kernel.py:f", "raise SystemExit(0)", "cannot be imported, at line 1: SystemExit"),
        ("kernel.py", KERNEL + "from gemmtune.tuner import tune\ntune('8x8', kernel=scaled)", "if __name__"),
        ("no_such_module:f", "", "No module named 'no_such_module'"),
        ("kernel.cu f", "", "a kernel is FILE.py:FUNCTION"),
    ],
)
def test_a_kernel_that_cannot_be_loaded_says_why(folder, text, content, message):
    (folder / "kernel.py").write_text(content)
    with pytest.raises(InputError, match=message):
        loading.load(text)


def test_a_kernel_from_a_notebook_reaches_a_worker_whole(declarations):
    declared = loading.load(declare(lambda x, w, *, BLOCK, kbatch: x @ w.T, name="cell"))
    sent = loading.ORIGINS["cell"]
    declarations()
    assert loading.find(sent).source_hash == declared.source_hash
    assert "BLOCK=4,kbatch" in catalog.instances(key("cell"))
