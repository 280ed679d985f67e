"""The CUDA kernels' logic, checked without a GPU."""

import pytest
import torch

from gemmtune.kernels import Config, grouped_gemm, int4x4_gemm, pack_int4x4, quantize_int4
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.keys.int4x4 import MAX_K, Int4x4Key
from gemmtune.kernels.core.keys.moe import MoeKey
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.formats.int8.format import Int8Key
from gemmtune.tuner.measure import workloads
from tests.kernels import emulator, sweep
from tests.samples import assert_product

pytestmark = pytest.mark.usefixtures("emulated")
CPU = torch.device("cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "stride"),
    {"int4": 37, "int8": 41, "grouped": 23, "grouped-int8": 61, "grouped-plain": 7, "batched": 5, "int4x4": 9}.items(),
)
def test_a_sample_of_instances_matches_float64(op, stride):
    assert sweep.check_all(sweep.cuda_cases(op, CPU, stride, size=1 if op.startswith("int") else 2), CPU) >= 3


@pytest.mark.parametrize(
    ("key", "m", "instance"),
    [
        (GroupedKey(70, 9216, experts=3), 2, "hopper-8x128x256-w2x1-s4-stream"),
        (GroupedKey(70, 9216, groups="9x128+70x9216"), 2, "hopper-8x128x256-w2x1-s4-stream"),
        (GroupedKey(70, 4000, bits=16, groups="70x50+9x4000"), 16, "ampere-8x64x64-w1-s8"),
        (MoeKey(128, 9216, experts=3), 1, "hopper-8x128x256-w2x1-s4-stream"),
        (BatchedKey(9, 4000, batch=3), 5, "ampere-8x64x64-w1-s8"),
    ],
)
def test_several_products_may_be_split_along_k(key, m, instance):
    assert catalog.instances(key)[instance].footprint(Problem(key, m), 8, emulator.DEVICE).parts > 1
    sweep.check(key, m, Config(instance, 8), CPU)


@pytest.mark.parametrize(
    ("key", "m", "config"),
    [
        (MoeKey(384, 656, weights="nvfp4", experts=2), 9, Config("hopper-8x256x128-w4x1-s5", 3)),
        (MoeKey(128, 288, "bf16", 32, experts=2, top_k=3, activations="fp8"), 30, Config("hopper-64x128x128-w2x1-s4")),
        (MoeKey(128, 201, group_size=-1, experts=2, top_k=2), 40, Config("ampere-48x128x128-w1-s2")),
    ],
    ids=str,
)
def test_gathered_rows_meet_paired_tiles(key, m, config):
    sweep.check(key, m, config, CPU)


@pytest.mark.parametrize("instance", ["hopper-8x64x128-w1x2-s8", "ampere-8x64x128-w1-s4"])
def test_wrong_counts_reach_no_further_than_the_rows(instance):
    w, x = quantize_int4(torch.randn(4, 8, 128).half()), torch.randn(20, 128).half()
    counts = torch.tensor([-5, 9, 2**31 - 1, 2**31 - 1], dtype=torch.int32)
    for config in (Config(instance), Config("cpu-64x128x256")):
        y = grouped_gemm(x, w, counts, config=config)
        assert_product(y[:9], x[:9], w.dequantize(torch.float32)[1])
        assert_product(y[9:], x[9:], w.dequantize(torch.float32)[2])


def test_int4x4_is_exact_at_its_largest_sum():
    lowest = pack_int4x4(torch.full((1, MAX_K), -8))
    for config in (Config("ampere-8x64x256-w1-s4", 4), Config("cpu-64x128x1024")):
        assert int4x4_gemm(lowest, lowest, config=config).item() == 64 * MAX_K


@pytest.mark.parametrize(
    "key",
    [Int8Key(70, 200, "bf16"), GroupedKey(70, 256, experts=8), BatchedKey(9, 99, "bf16", 3, True), Int4x4Key(9, 70)],
    ids=str,
)
def test_the_tuners_exact_inputs_give_no_error_at_all(key):
    problem, workload = Problem(key, 11), workloads.workload(key, CPU, True)
    case = workload.case(problem.m)
    case.direct(Config(catalog.competitors(key, emulator.DEVICE)[0].name, 2))(workload.weights)
    assert case.error() == 0
