import pytest
import torch

from gemmtune.kernels import int4_gemm
from gemmtune.kernels.core.errors import CompileError
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.problem import Device, Problem
from gemmtune.kernels.cuda import compiler
from gemmtune.kernels.dispatch import catalog, correction, fallback
from gemmtune.kernels.dispatch.cost import CostModel, Launches
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.kernels.families.cublas.instances import CublasInstance
from gemmtune.kernels.families.nvrtc import NvrtcInstance
from gemmtune.kernels.families.triton.instances import DenseInstance
from gemmtune.kernels.formats.int4.format import Int4Key
from tests.samples import A100, H100, H200, assert_product, random_weights

pytestmark = pytest.mark.skipif(compiler.version() is None, reason="needs NVRTC")


def test_a_bucket_is_ranked_once_in_one_pass_of_the_cost_model(monkeypatch):
    passes, described, expected_us, occupancy = [], [], correction.expected_us, NvrtcInstance._stream_k
    monkeypatch.setattr(correction, "expected_us", lambda *given: passes.append(1) or expected_us(*given))
    monkeypatch.setattr(NvrtcInstance, "_stream_k", lambda *given: described.append(given[0]) or occupancy(*given))
    fallback.forget()
    catalog.candidates.cache_clear()
    assert len({fallbacks(Problem(Int4Key(4352, 4096), m), H100) for m in range(33, 49)}) == 1
    assert len(passes) == 1
    assert 0 < len(described) == len(set(described))  # not once for each KBatch


@pytest.mark.parametrize(
    ("key", "device", "is_corrected"),
    [
        (Int4Key(4352, 4096, "bf16", 32), H200, True),
        (Int4Key(4352, 4096), A100, False),
        (Int4Key(4352, 4096).as_batch_invariant(), H100, False),  # A new fit must not change its order of summation.
        (GroupedKey(4352, 4096, experts=8), H100, False),
    ],
)
def test_the_correction_applies_only_to_what_it_was_fitted_to(key, device, is_corrected):
    problem = Problem(key, 16)
    launches = Launches.of(problem, device, list(catalog.candidates(problem, device).values()))
    assert (
        correction.expected_us(key, device, launches) != CostModel.shipped().time_us(launches)
    ).any() == is_corrected


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 128), (8192, 1 << 21, 128), (16, 8, 1 << 21), (8192, 151936, 65536)])
def test_far_from_the_measured_shapes_the_correction_keeps_near_the_cost_model(m, n, k):
    problem = Problem(Int4Key(n, k), m)
    footprints = catalog.candidates(problem, H100)
    times = CostModel.shipped().time_us(Launches.of(problem, H100, list(footprints.values())))
    assert times[list(footprints).index(fallbacks(problem, H100)[0])] < 1.3 * times.min()


def test_experts_have_buckets_for_every_row_that_their_tokens_make():
    key = GroupedKey(1536, 2048, experts=128)
    assert key.buckets[-1] == 8192 * 8
    assert key.buckets[: len(Int4Key(64, 128).buckets)] == Int4Key(64, 128).buckets


def test_an_architecture_that_nvrtc_does_not_know_gets_triton():
    pytest.importorskip("triton")
    (first, *_) = fallbacks(Problem(Int4Key(4096, 4096), 16), Device("future", "sm_990", 100))
    assert first.instance.startswith("triton-")


def test_the_next_tier_serves_if_nothing_in_one_compiles(emulated, monkeypatch, bound):
    def refuse(*arguments):
        raise CompileError("it does not fit")

    monkeypatch.setattr(NvrtcInstance, "bind", refuse)
    monkeypatch.setattr(CublasInstance, "bind", refuse)
    monkeypatch.setattr(DenseInstance, "bind", refuse)
    (w, values), x = random_weights(Int4Key(64, 256), torch.device("cpu")), torch.randn(3, 256).half()
    with pytest.warns(UserWarning, match="it does not fit"):
        assert_product(int4_gemm(x, w), x, values)
    assert [config.instance.partition("-")[0] for config in bound] == ["cpu"]
