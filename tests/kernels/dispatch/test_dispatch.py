import csv
import warnings
from dataclasses import replace

import pytest
import torch

from gemmtune.kernels import Config, int4_gemm, load_table
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.errors import CompileError
from gemmtune.kernels.core.problem import Device, Problem
from gemmtune.kernels.core.table import Entry, Table
from gemmtune.kernels.cuda.devices import describe, environment
from gemmtune.kernels.dispatch import catalog, dispatcher
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.kernels.families.cpu.instances import CpuInstance
from gemmtune.kernels.formats.int4.format import Int4Key
from tests.samples import A100, H100, H200, KEY, L4, LARGE, MI300, SMALL, assert_product, entry, python, random_weights

CPU = torch.device("cpu")
TINY = Int4Key(64, 512)
FIRST, SECOND = Config("cpu-64x128x256", 2), Config("cpu-512x256x512", 1)


def test_tables_are_consulted_in_order():
    own, alike, shipped = (
        entry(device=d, small=Config(SMALL.instance, kb)) for d, kb in ((H200, 3), (H100, 4), (H200, 5))
    )
    problem = Problem(KEY, 16)
    assert Dispatcher(Table([alike, own]), Table([shipped])).resolve(problem, H200).kbatch == 3
    assert Dispatcher(Table([alike]), Table([shipped])).resolve(problem, H200).kbatch == 4
    assert Dispatcher(Table([entry(device=A100)]), Table([shipped])).resolve(problem, H200).kbatch == 5
    assert Dispatcher(Table(), Table()).resolve(problem, H200) == fallbacks(problem, H200)[0]


def test_instance_and_kbatch_come_from_one_row():
    dispatcher = Dispatcher(Table([entry()]))
    assert [dispatcher.resolve(Problem(KEY, m), H100) for m in (15, 16, 17)] == [SMALL, SMALL, LARGE]


@pytest.mark.parametrize(
    ("device", "families"),
    [
        (H100, {"hopper", "ampere"}),
        (A100, {"ampere"}),
        (L4, {"ampere"}),
        (MI300, {"triton"}),
        (Device("Tesla T4", "sm_75", 40), {"cpu"}),
    ],
)
def test_any_problem_on_any_device_gets_a_config_that_runs(device, families):
    dispatcher = Dispatcher(Table([entry()]))
    for key in (KEY, Int4Key(1, 1, group_size=-1), Int4Key(100000, 7392, "bf16", 32, True)):
        for m in (1, 17, 1000, 10**7):
            config = dispatcher.resolve(Problem(key, m), device)
            assert catalog.why_not(config, key, device) is None
            assert config.instance.split("-")[0] in families


@pytest.fixture
def ran(monkeypatch):
    """The instances that have been launched."""
    names, run = [], CpuInstance._run
    monkeypatch.setattr(CpuInstance, "_run", lambda self, *rest: (names.append(self.name), run(self, *rest)))
    return names


def table_at(path, small, source=CpuInstance.source_hash(), **changes):  # noqa: B008
    rows = [replace(row, source=source) for row in entry(small=small, large=SECOND).rows]
    path.write_text(table_file.dumps(Table([Entry(replace(environment(CPU), **changes), TINY, rows)])))
    return path


def call(m):
    w, values = random_weights(TINY, CPU)
    x = torch.randn(m, TINY.k).half()
    assert_product(int4_gemm(x, w), x, values)


def test_load_table_replaces_the_table_that_the_variable_names(tmp_path, monkeypatch, ran):
    monkeypatch.setenv("GEMMTUNE_TABLE", str(table_at(tmp_path / "a.json", FIRST)))
    call(4)
    load_table(table_at(tmp_path / "b.json", SECOND))
    call(4)
    load_table(None)
    call(4)
    assert ran == [FIRST.instance, SECOND.instance, FIRST.instance]


def test_a_table_that_fails_to_load_leaves_the_last_one_in_force(tmp_path, ran):
    load_table(table_at(tmp_path / "a.json", FIRST))
    with pytest.raises(FileNotFoundError):
        load_table(tmp_path / "missing.json")
    call(4)
    assert ran == [FIRST.instance]


@pytest.mark.parametrize("config", [Config("cpu-1x2x3"), Config(FIRST.instance, 99), SMALL])
def test_a_config_that_cannot_run_warns_once_and_falls_back(tmp_path, config):
    load_table(table_at(tmp_path / "a.json", config))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(4)
        call(5)
    assert [config.instance in str(each.message) for each in caught] == [True]


def test_an_instance_that_does_not_compile_falls_back(tmp_path, monkeypatch, ran):
    bind = CpuInstance.bind

    def bind_others(self, *rest):
        if self.name == FIRST.instance:
            raise CompileError("it spills")
        return bind(self, *rest)

    monkeypatch.setattr(CpuInstance, "bind", bind_others)
    load_table(table_at(tmp_path / "a.json", FIRST))
    with pytest.warns(UserWarning, match="it spills"):
        call(4)
    assert ran == [fallbacks(Problem(TINY, 4), describe(CPU))[0].instance]


def test_the_plans_that_are_kept_are_bounded(monkeypatch):
    monkeypatch.setattr("gemmtune.kernels.dispatch.call.MAX_PLANS", 3)
    for m in range(1, 9):
        call(m)
    assert len(dispatcher.current.plans) <= 3


@pytest.mark.parametrize("change", [{"driver": "570"}, {"compiler": "NVRTC 12.8"}, {"source": "old"}])
@pytest.mark.parametrize("whose", ["user's", "shipped"])
def test_a_stale_table_warns_once_and_keeps_serving(tmp_path, monkeypatch, ran, change, whose):
    tables = [table_file.read(table_at(tmp_path / "a.json", FIRST, **change)), Table()]
    monkeypatch.setattr(dispatcher, "current", Dispatcher(*(tables if whose == "user's" else tables[::-1])))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(4)
        call(40)
    assert ran == [FIRST.instance, SECOND.instance]
    (part,) = change
    assert [part in str(each.message) for each in caught] == [True] * (whose == "user's" or part == "source")


SERVER = """
import multiprocessing, torch
from gemmtune.kernels import int4_gemm, quantize_int4, warmup
torch.set_num_threads(1)
w = quantize_int4(torch.randn(64, 512).half())
warmup([w])

def serve():
    for m in [4] * 30 + [40] * 5 + [0]:
        int4_gemm(torch.randn(m, 512).half(), w)

serve()
children = [multiprocessing.get_context("fork").Process(target=serve) for _ in range(3)]
for step in ("start", "join"):
    for child in children:
        getattr(child, step)()
"""


def test_traffic_from_several_processes_adds_up(tmp_path):
    from gemmtune.tuner.shapes import sources

    table, traffic = table_at(tmp_path / "a.json", FIRST), tmp_path / "traffic.csv"
    python("-c", SERVER, GEMMTUNE_TABLE=str(table), GEMMTUNE_RECORD=str(traffic))
    seen = [(each.key, each.m, each.count, each.misses, each.captured) for each in sources.read(traffic)]
    assert seen == [(TINY, 4, 120, 0, False), (TINY, 40, 20, 20, False)]


def test_traffic_that_cannot_be_written_does_not_stop_serving(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_RECORD", str(tmp_path / "missing" / "traffic.csv"))
    with pytest.warns(UserWarning, match="cannot record traffic"):
        call(4)


@pytest.mark.gpu
def test_a_captured_call_is_flagged(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_RECORD", str(tmp_path / "traffic.csv"))
    w, _ = random_weights(TINY, torch.device("cuda:0"))
    x = torch.randn(4, TINY.k, device="cuda:0").half()
    int4_gemm(x, w)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        int4_gemm(x, w)
    with (tmp_path / "traffic.csv").open() as file:
        assert [line["captured"] for line in csv.DictReader(file)] == ["False", "True"]
