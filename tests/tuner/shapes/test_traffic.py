import pytest
import torch

from gemmtune.kernels import batched_gemm, grouped_gemm, int4_gemm, int4x4_gemm, pack_int4x4, quantize_int4
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.keys.int4x4 import Int4x4Key
from gemmtune.kernels.core.keys.registry import DECLARED
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.dispatch.traffic import Recorder
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.shapes import plan
from gemmtune.tuner.shapes.sources import CountedShape, read

HEADER = "op,n,k,fields,m,count,misses,captured\n"
LINE = "int4,4096,1024,dtype=bf16 group_size=-1 zero_points=True,16,25,3,False\n"
SERVED = CountedShape(Int4Key(4096, 1024, "bf16", -1, True), 16, 25, misses=3)


def test_what_the_dispatcher_records_is_read_back(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_RECORD", str(tmp_path / "traffic"))
    monkeypatch.setattr("gemmtune.kernels.dispatch.traffic.FLUSH_INTERVAL_S", -1)
    w = quantize_int4(torch.randn(64, 256).bfloat16(), group_size=64)
    for m in (3, 40, 3, 3):
        int4_gemm(torch.randn(m, 256).bfloat16(), w)
    key = Int4Key(64, 256, "bf16", 64)
    assert read(tmp_path / "traffic") == [CountedShape(key, 3, 3, misses=3), CountedShape(key, 40, 1, misses=1)]


def test_operations_share_one_file(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_RECORD", str(tmp_path / "traffic"))
    x, w, nibbles = torch.ones(3, 32).half(), torch.ones(2, 8, 32).half(), pack_int4x4(torch.ones(5, 64))
    grouped_gemm(x, w, torch.tensor([1, 2]))
    grouped_gemm([x, x[:, :16]], [w[0], w[1, :4, :16]])
    batched_gemm(x.expand(2, 3, 32), w.mT)
    int4x4_gemm(nibbles, nibbles)
    assert [(each.key, each.m, each.count) for each in read(tmp_path / "traffic")] == [
        (GroupedKey(8, 32, bits=16, experts=2), 3, 1),
        (GroupedKey(8, 32, bits=16, groups="4x16+8x32"), 6, 1),
        (BatchedKey(8, 32, batch=2, transpose_b=True), 3, 1),
        (Int4x4Key(5, 64), 5, 1),
    ]


def test_a_budget_goes_to_captured_calls_and_then_to_where_the_time_is(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    recorder = Recorder(tmp_path / "traffic")
    for m, calls, on_gpu in [(32, 1, False), (16, 500, False), (8, 1, True)]:
        launch = recorder.counting(lambda: None, Problem(SERVED.key, m), is_tuned=True, on_gpu=on_gpu)
        for _ in range(calls):
            launch()
    recorder.flush()
    tiers = plan.tiers(plan.cells(read(tmp_path / "traffic")), has_budget=True)
    assert [task.ms for (task,) in tiers] == [[8], [16], [32]]


def test_an_unknown_operation_is_refused(source):
    with pytest.raises(InputError, match="line 2: there is no operation 'int3'"):
        read(source(HEADER + LINE.replace("int4", "int3")))


def test_the_traffic_of_several_processes_is_summed(source):
    path = source(HEADER + LINE + HEADER + LINE.replace("False", "True") + LINE)
    assert read(path) == [CountedShape(SERVED.key, 16, 75, captured=True, misses=9)]


@pytest.mark.parametrize("order", [range(9), range(8, -1, -1), range(6, -1, -1)], ids=["added", "moved", "removed"])
def test_traffic_that_went_through_a_spreadsheet_keeps_its_fields(source, order):
    table = [[*HEADER.strip().split(","), "Remarks"], [*LINE.strip().replace("False", "FALSE").split(","), "checked"]]
    assert read(source("\n".join(";".join(row[at] for at in order) for row in table))) == [SERVED]


def test_a_row_of_totals_is_skipped_but_not_a_kernel_of_that_name(source, monkeypatch):
    monkeypatch.setitem(DECLARED, "sum", {})
    with pytest.warns(UserWarning, match="line 3: skipped as a row of totals"):
        (found,) = read(source(f"{HEADER}sum,64,128,,16,25,0,False\nTotal,64,128,,16,25,0,\n"))
    assert (found.key.op, found.count) == ("sum", 25)


def test_a_whole_traffic_line_needs_no_line_break(source):
    assert read(source(HEADER + LINE.rstrip())) == [SERVED]


@pytest.mark.parametrize("appended", ["", HEADER + LINE], ids=["last", "followed"])
def test_a_traffic_line_cut_anywhere_is_skipped_with_a_warning(source, appended):
    for length in range(1, len(LINE) - 1):
        with pytest.warns(UserWarning, match="line 3: skipped"):
            (found,) = read(source(HEADER + LINE + LINE[:length] + appended))
        assert (found.key, found.m, found.count) == (SERVED.key, 16, 50 if appended else 25)
