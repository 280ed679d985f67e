import sys
from dataclasses import dataclass
from typing import ClassVar

import pytest

from gemmtune.kernels import registry, table_file
from gemmtune.kernels.errors import InputError
from gemmtune.kernels.int4 import operation
from gemmtune.kernels.int4.key import Int4Key
from gemmtune.tuner.nightly import job_file
from tests.samples import ROOT
from tests.tuner.nightly.conftest import JOB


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


@dataclass(frozen=True)
class StackedKey(Int4Key):
    op: ClassVar[str] = "stacked"
    batch: int = 1
    layout: str = "tn"


def test_any_registered_operation_can_be_named_with_its_own_and_inherited_fields(site, monkeypatch):
    monkeypatch.setitem(registry.KEY_TYPES, "stacked", StackedKey)
    monkeypatch.setitem(sys.modules, "gemmtune.kernels.stacked.operation", operation)
    site.write('[[tune]]\nop = "stacked"\nshapes = "64x128"\nm = 1\nbatch = [2, 4]\nlayout = "nn"\ndtype = "bf16"')
    assert site.night().status == "success"
    keys = [StackedKey(64, 128, "bf16", batch=batch, layout="nn") for batch in (2, 4)]
    assert [entry.key for entry in table_file.read(site.table)] == keys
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
