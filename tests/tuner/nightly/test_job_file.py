import json

import pytest

from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.keys.int4x4 import Int4x4Key
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.formats.int8.format import Int8Key
from gemmtune.tuner.nightly import job_file
from tests.samples import ROOT
from tests.tuner.nightly.conftest import JOB
from tests.tuner.shapes.configs import DENSE


def test_lists_of_types_multiply_and_paths_are_the_files_own(site):
    (site.folder / "seen.csv").write_text("M,N,K\n7,64,128\n")
    site.write('db = "own.db"\n[[tune]]\nsources = "seen.csv"\ndtype = ["fp16", "bf16"]\ngroup_size = [32, 64]')
    job = site.job()
    assert {(cell.problem.key.dtype, cell.problem.key.group_size, cell.problem.m) for cell in job.cells} == {
        (dtype, group, 7) for dtype in ("fp16", "bf16") for group in (32, 64)
    }
    assert (job.db, job.outputs.table) == (site.folder / "own.db", site.table)


def test_a_file_from_windows_reads_the_same(site):
    clean = site.job()
    (site.folder / "job.toml").write_text(JOB, "utf-8-sig", newline="\r\n")
    assert site.job() == clean


@pytest.mark.parametrize(
    ("lines", "keys"),
    [
        ('op = "int4x4"', [Int4x4Key(64, 128)]),
        ('op = "int8"\ndtype = "bf16"', [Int8Key(64, 128, dtype="bf16")]),  # an inherited field
        ('op = "grouped"\nexperts = 8\nbits = 16', [GroupedKey(64, 128, bits=16, experts=8)]),
        ('op = "batched"\nbatch = [2, 4]', [BatchedKey(64, 128, batch=2), BatchedKey(64, 128, batch=4)]),
    ],
)
def test_any_operation_can_be_named_with_its_keys_fields(site, lines, keys):
    site.write(f'[[tune]]\nshapes = "64x128"\nm = 1\n{lines}')
    assert site.nightly().status == "success"
    assert [entry.key for entry in table_file.read(site.table)] == keys


def test_another_operations_field_is_refused(site):
    site.write(JOB + "batch = 2")
    with pytest.raises(InputError, match="no key 'batch'"):
        site.job()


def test_no_path_depends_on_where_cron_starts(site, monkeypatch, tmp_path_factory):
    monkeypatch.chdir(elsewhere := tmp_path_factory.mktemp("home"))
    site.write('db = "sqlite:///own.db"\n' + JOB)
    assert site.job().db == site.folder / "own.db"
    (elsewhere / "seen.csv").write_text("M,N,K\n7,64,128\n")
    site.write('[[tune]]\nsources = "seen.csv"')
    with pytest.raises(InputError, match="cannot read"):
        site.job()


def test_an_output_may_not_replace_a_source(site):
    (site.folder / "table.csv").write_text("M,N,K\n7,64,128\n")
    site.write(JOB + '[[tune]]\nsources = "table.csv"')
    with pytest.raises(InputError, match="csv would overwrite"):
        site.job()


def test_a_job_of_the_first_format_keeps_its_meaning(site):
    (site.folder / "config.json").write_text(json.dumps(DENSE))
    site.write((ROOT / "tests/data/job_v1.toml").read_text())
    job = site.job()
    assert job.db == site.folder / "own.db"
    assert job.outputs == job_file.Outputs(*(site.folder / name for name in ("t.json", "s.json", "t.csv", "r.html")))
    assert (job.devices, job.time_budget, job.trials, job.tolerance, job.deadline) == (["cpu"], 600, 8, 0.2, 60)
    layers = (512, 1024), (128, 1024), (1024, 512), (1536, 1024), (1024, 1536)
    assert {(cell.problem.key, cell.problem.m) for cell in job.cells} == {
        *((Int4Key(*shape), 4) for shape in ((1024, 1024), (512, 2048))),
        *((Int4Key(64, 128, "bf16", 32, zero_points=True), m) for m in (1, 16, 24)),
        (BatchedKey(64, 128, batch=2, transpose_b=True), 8),
        *((Int4Key(*shape, "bf16"), 2) for shape in layers),
    }


def test_the_example_is_valid():
    assert job_file.read(ROOT / "examples/nightly/job.toml").cells


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("trials", "trails", "no key 'trails'; did you mean 'trials'"),
        ("trials = 4", "trials = 0", "trials must be more than 0"),
        ("trials = 4", "trials = true", "trials must be a whole number"),
        ("trials = 4", 'time_budget = "1h"', "time_budget must be a number"),
        ("trials = 4", "time_budget = nan", "time_budget must be more than 0"),
        ("trials = 4", "tolerance = 10", "0.1 for 10%"),
        ("trials = 4", 'devices = "cpu"\nray = "auto"', "cannot be used with ray"),
        ("trials = 4", "trials = = 4", "line 2"),
        ("csv =", "xlsx =", r"in \[output\], there is no key 'xlsx'"),
        ("table.csv", "table.json", "the same file"),
        ("table.csv", "gemmtune.db", "overwrite the database"),
        ("table.csv", "missing/table.csv", "does not exist"),
        ("[[tune]]", "[[tunes]]", "no key 'tunes'"),
        ("m = [1, 16]", "m = [1.5]", r"in \[\[tune\]\] number 1, m must be a whole number or text"),
        ("m = [1, 16]", "m = []", "m is an empty list"),
        ("m = [1, 16]", 'dtype = "fp8"', "fp16 or bf16"),
        ("m = [1, 16]", "tp = 2", "only to a model"),
        ("m = [1, 16]", "time_budget = 9", "no key 'time_budget'; move it above the first section"),
        ("m = [1, 16]", 'op = "fp3"', "no operation 'fp3'"),
        ("m = [1, 16]", 'op = "ck"', "use `gemmtune ck`"),
        ("trials = 4", 'ray = ""', "ray is blank"),
        ("trials = 4", 'db = ":memory:"', "not in memory"),
        ("trials = 4", "time_budget = 01:00:00", "must be a number, not a date or time"),
        ("trials = 4", "trials = " + "9" * 5000, "not TOML"),
        ("trials = 4", "trials = " + "[" * 5000, "not TOML"),
        ("table.csv", r"out\table.csv", "csv holds a control character"),
        ("table.csv", "~no-such-user/table.csv", "does not exist"),
        ("table.csv", "job.toml", "which the job reads"),
        ("128x1024", "128", "a shape is NxK"),
        ("trials = 4", "#" * (1 << 20), "at most 1024 KB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_refused_by_name(site, old, new, cause):
    site.write(JOB.replace(old, new))
    with pytest.raises(InputError, match=f"job.toml.*{cause}"):
        site.job()
