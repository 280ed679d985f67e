import json
from dataclasses import replace

import pytest
import torch

from gemmtune.kernels.core.keys.registry import make_key
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.kernels.families.cpu.instances import CpuInstance
from gemmtune.tuner.measure import bench, workloads
from gemmtune.tuner.measure.comparison import Cell, summarise
from gemmtune.tuner.measure.peers import torch_int4
from gemmtune.tuner.measure.roofline import Roofline
from tests.samples import H100, KEY

BENCH = "bench --shape 64x256 --device cpu"
GPT_OSS = {"weights": "mxfp4", "dtype": "bf16", "activation": "swigluoai", "interleaved": True}


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(bench, "ROUNDS", 1)


def cell(m, **times):
    return Cell(Problem(KEY, m), Config("any"), times, {}, 1.0, {})


def test_the_best_peer_is_chosen_in_each_cell_and_never_cublas():
    cells = [cell(1, gemmtune=2, humming=8, marlin=4, cublas=1), cell(64, gemmtune=2, humming=16, marlin=20)]
    found = {(each.band, each.peer): each for each in summarise([*cells, cell(256, gemmtune=4, machete=3)])}
    decode, prefill = found["M <= 128", "best peer"], found["M > 128", "best peer"]
    assert (decode.geomean, decode.worst, decode.cells) == (pytest.approx(4), 2, 2)
    assert (decode.worst_cell, prefill.worst) == (f"1x{KEY.n}x{KEY.k}", 0.75)
    assert found["M > 128", "roofline"].geomean == pytest.approx(0.25)


def test_the_roofline_is_the_longer_of_reading_and_arithmetic():
    roofline, key = Roofline(gb_per_s=3000, tflop_per_s=700), make_key("int4", {"n": 8192, "k": 8192})
    assert roofline.time_us(Problem(key, 1)) == pytest.approx(8192**2 * (0.5 + 2 / 128) / 3e6)
    assert roofline.time_us(Problem(key, 8192)) == pytest.approx(2 * 8192**3 / 7e8)
    assert roofline.time_us(Problem(replace(key, activations="fp8"), 8192)) == pytest.approx(8192**3 / 7e8)


@pytest.mark.parametrize(
    ("op", "fields"),
    [
        ("int4", {}),
        ("int4", {"dtype": "bf16", "group_size": 64, "zero_points": True}),
        ("int8", {}),
        ("mxfp4", {"dtype": "bf16"}),
        ("nvfp4", {}),
        ("moe", {"experts": 4, "top_k": 2}),
        ("moe", {"n": 384, "k": 192, "experts": 4, "top_k": 2, **GPT_OSS}),
        ("moe", {"experts": 4, "top_k": 2, "projection": "down"}),
        ("grouped", {"experts": 4}),
        ("grouped", {"groups": "256x256+64x128", "bits": 16}),
        ("batched", {"batch": 2}),
        ("int4x4", {}),
    ],
)
def test_every_peer_passes_its_check_and_no_check_passes_another_result(op, fields, device):
    key = make_key(op, {"n": 256, "k": 256, **fields})
    for name, peer in workloads.peers(key, device).items():
        assert (peer.check is None) == (name == "floor")
        for for_m in peer.copy() if peer.check else ():
            result = for_m(24, 0)()
            assert peer.check(24, result) <= 1, name
            wrong = result.roll(1, -1) if torch.is_tensor(result) else [each.roll(1, -1) for each in result]
            assert peer.check(24, wrong) > 1, name


@pytest.mark.parametrize("place", ["emulated", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_fp8_activations_are_timed_beside_our_16_bit_call(request, place):
    device = torch.device(request.getfixturevalue(place) or "cpu" if place == "emulated" else place)
    peers = workloads.peers(make_key("int4", {"n": 128, "k": 256, "activations": "fp8"}), device)
    assert list(peers)[:3] == ["gemmtune", "ordinary", "floor"]
    results = {name: peer.copy()[0](8, 0)() for name, peer in peers.items() if peer.check}
    assert all(peers[name].check(8, result) <= 1 for name, result in results.items())
    assert peers["ordinary"].check(8, results["ordinary"]) < 0.05  # Rounding to fp8 would exceed this.


def refuse(*arguments):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("linear", "ms", "reason"),
    [
        (refuse, [1, 8], "RuntimeError: no kernel image (test_bench.py:"),
        (lambda w: lambda x: refuse() if len(x) == 8 else x.float() @ w.values().T, [8], "no kernel image"),
        (lambda w: lambda x: x.float() @ w.values().flip(0).T, [1, 8], "wrong result"),
    ],
)
def test_a_peer_that_fails_is_named_and_left_out(run, monkeypatch, linear, ms, reason):
    monkeypatch.setattr(torch_int4, "linear", linear)
    printed = run(f"{BENCH} --m 1,8 --json")
    cells = json.loads(printed.out)["cells"]
    assert [each["m"] for each in cells if "torch" not in each["time_us"]] == ms
    assert all(reason in each["left_out"]["torch"] for each in cells if each["m"] in ms)
    assert all(each["time_us"]["gemmtune"] > 0 for each in cells)
    assert f"torch failed at M = {', '.join(map(str, ms))}" in printed.err


@pytest.mark.gpu
def test_a_peer_that_waits_for_the_gpu_is_left_out_and_the_others_are_timed(run, monkeypatch):
    monkeypatch.setattr(torch_int4, "linear", lambda w: lambda x: x.cpu().to(x.device).float() @ w.values().T)
    cells = json.loads(run("bench --shape 64x256 --m 1,8 --without marlin --json").out)["cells"]
    assert all("synchronizing" in each["left_out"]["torch"] and each["time_us"]["gemmtune"] > 0 for each in cells)


def test_a_wrong_result_of_our_own_gives_no_figure_and_fails_the_run(run, monkeypatch):
    monkeypatch.setattr("gemmtune.tuner.measure.workloads.dense.dense_gemm", lambda x, w: x.new_ones(len(x), 64))
    printed = run(f"{BENCH} --m 1", 1)
    assert "gemmtune failed in 1 cells" in printed.err
    assert "geometric mean" not in printed.out


def test_a_run_that_is_cut_short_keeps_its_finished_keys(run, monkeypatch):
    peers = workloads.peers

    def interrupted(key, device):
        return peers(key, device) if key.n == 64 else (_ for _ in ()).throw(SystemExit(143))

    monkeypatch.setattr(workloads, "peers", interrupted)
    out = run(f"{BENCH} --shape 128x256 --m 1,256 --band 200-300 --without dense", 143).out
    assert all(words in out for words in ("int4 64x256", "decode", "prefill", "M = 200-300", "roofline"))
    assert "dense" not in out


def test_the_batch_invariant_mode_is_timed_beside_the_ordinary_one(run, monkeypatch):
    served, bind = set(), CpuInstance.bind
    monkeypatch.setenv("GEMMTUNE_BATCH_INVARIANT", "1")
    monkeypatch.setattr(CpuInstance, "bind", lambda *given: served.add(given[1].key) or bind(*given))
    (found,) = json.loads(run(f"{BENCH} --m 3 --batch-invariant --json").out)["cells"]
    assert list(found["time_us"]) == ["gemmtune", "ordinary", "floor"]
    assert {key.batch_invariant for key in served} == {True, False}


def test_a_models_experts_are_timed_as_one_layer(run, tmp_path):
    (tmp_path / "experts.csv").write_text("n,k,projection\n256,128,up\n128,128,down\n")
    report = json.loads(run("bench --shapes experts.csv --op moe --field experts=4 --m 64 --device cpu --json").out)
    (found,) = report["cells"]
    assert found["roofline_us"] >= 2 * 64 * 3 * 128 * 128 / report["roofline"]["tflop_per_s"] / 1e6 * 0.999


def test_shapes_come_with_their_own_m_or_else_the_reference_grids(run, tmp_path):
    (tmp_path / "calls.csv").write_text("m,n,k\n3,64,128\n")
    (tmp_path / "layers.csv").write_text("n,k\n8,128\n")
    cells = json.loads(run("bench --shapes calls.csv --shapes layers.csv --device cpu --json").out)["cells"]
    assert [each["m"] for each in cells] == [3, 1, *range(16, 129, 16), 256, 1024, 4096]


@pytest.mark.parametrize(
    ("options", "message"),
    [("--without gemmtune", "no peer"), ("--family ampere", "has no family"), ("--band 9-1", "backwards")],
)
def test_mistakes_are_refused_before_anything_runs(run, options, message):
    assert message in run(f"{BENCH} {options}", 2).err


def test_one_family_passes_over_the_rows_of_others():
    problem = Problem(replace(KEY, n=8192, k=8192), 16)
    assert dispatcher.current.resolve(problem, H100).instance.startswith("hopper-")
    assert bench.OneFamily("ampere", dispatcher.current).resolve(problem, H100).instance.startswith("ampere-")
