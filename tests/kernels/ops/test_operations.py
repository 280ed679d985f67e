"""The functions beside `int4_gemm`. test_families.py checks their arithmetic."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gemmtune.kernels import (
    Config,
    batched_gemm,
    grouped_gemm,
    int4_gemm,
    int4x4_gemm,
    int8_gemm,
    pack_int4x4,
    pack_int8,
    quantize_int4,
    quantize_int8,
    warmup,
)
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.cuda import compiler
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.kernels.ops.int4x4.nibbles import unpack
from tests.samples import H100, assert_product

GPU = torch.device("cuda:0")


@pytest.fixture
def randn(device):
    return lambda *shape: torch.randn(shape, device=device).half()


@given(
    st.integers(1, 140),
    st.integers(1, 9),
    st.sampled_from([32, 64, 128, None]),
    st.sampled_from([torch.half, torch.bfloat16]),
)
def test_signed_and_offset_bytes_pack_alike_and_lose_nothing(n, count, group, dtype):
    k = count * (group or 37)
    q, scales = torch.randint(-128, 128, (n, k), dtype=torch.int8), torch.rand(n, count if group else 1).to(dtype)
    w = pack_int8(q, scales if group else scales[:, 0])
    assert torch.equal(w.data, pack_int8((q.int() + 128).to(torch.uint8), scales).data)
    assert torch.equal(w.dequantize(torch.float32), q * scales.float().repeat_interleave(group or k, 1))


def test_quantising_to_8_bits_errs_by_half_a_step():
    weight = torch.randn(70, 200).half()
    error = quantize_int8(weight).dequantize(torch.float32) - weight
    assert (error.abs() <= weight.abs().amax(1, keepdim=True).float() / 127 * 0.57).all()  # The scale is rounded too.


def test_nibbles_are_twos_complement_with_the_first_one_low():
    assert pack_int4x4(torch.tensor([1, -2, -8])).tolist() == [0xE1, 0x08]
    values = torch.randint(-8, 8, (3, 5, 6), dtype=torch.int8)
    assert torch.equal(unpack(pack_int4x4(values.mT.contiguous().mT)), values)


def test_stacked_experts_are_each_packed_as_if_alone():
    weight = torch.randn(3, 70, 256).half()
    stacked = quantize_int4(weight, 64, zero_points=True)
    assert stacked.shape == (3, 70, 256)
    assert torch.equal(stacked.dequantize()[2], quantize_int4(weight[2], 64, zero_points=True).dequantize())


def test_nothing_to_do_gives_empty_results(randn, device):
    counts, nibbles = torch.zeros(2, dtype=torch.int32, device=device), pack_int4x4(randn(5, 8) * 0)
    assert grouped_gemm([], []) == []
    assert grouped_gemm([randn(0, 8)], [randn(4, 8)])[0].shape == (0, 4)
    assert grouped_gemm(randn(0, 8), randn(2, 4, 8), counts).shape == (0, 4)
    assert int8_gemm(randn(0, 8), quantize_int8(randn(4, 8))).shape == (0, 4)
    assert int4x4_gemm(nibbles[:0].view(2, 0, 4), nibbles).shape == (2, 0, 5)
    assert torch.equal(batched_gemm(randn(2, 3, 0), randn(2, 0, 4)), randn(2, 3, 4) * 0)


def test_an_output_may_be_an_input(randn, device):
    x, w, residual = randn(70, 32), randn(1, 32, 32), randn(70, 32)
    counts, a = torch.tensor([70], device=device), x.clone()[None]
    expected = grouped_gemm(x, w, counts, residual=residual)
    assert torch.equal(grouped_gemm(x, w, counts, residual=(own := residual.clone()), out=own), expected)
    assert torch.equal(grouped_gemm(own := x.clone(), w, counts, residual=residual, out=own), expected)
    assert batched_gemm(a, w, out=a) is a
    assert_product(a[0], x, w[0].T)


def test_mistakes_are_refused_by_name(randn, device):
    x, w, experts, counts = randn(4, 128), randn(8, 128), randn(2, 8, 128), torch.tensor([1, 3], device=device)
    nibbles = pack_int4x4(x * 0)
    for cause, call in {
        "pack_int8": lambda: int8_gemm(x, quantize_int4(w)),
        "pack_int4": lambda: int4_gemm(x, quantize_int8(w)),
        "use grouped_gemm": lambda: int4_gemm(x, quantize_int4(experts)),
        "q must be int8, or uint8": lambda: pack_int8(w.long(), w[:, 0]),
        "and their counts": lambda: grouped_gemm(x, experts),
        r"must be \[E, N, K\]": lambda: grouped_gemm(x, w, counts),
        r"counts must have the shape \[2\]": lambda: grouped_gemm(x, experts, counts[:1]),
        "int32 or int64": lambda: grouped_gemm(x, experts, [1, 3]),
        "on meta": lambda: grouped_gemm(x, experts, counts.to("meta")),
        r"bias must have the shape \[2, 8\]": lambda: grouped_gemm(x, experts, counts, bias=randn(8)),
        "each of the 2 groups": lambda: grouped_gemm([x, x], [w]),
        "residual must be a list": lambda: grouped_gemm([x], [w], residual=randn(4, 8)),
        r"x\[1\] must have the shape \[4, 64\]": lambda: grouped_gemm([x, x], [w, w[:, :64]]),
        r"w\[1\] differs from w\[0\]": lambda: grouped_gemm([x, x], [w, quantize_int4(w)]),
        "a tensor or packed weights, not a list": lambda: grouped_gemm([x], [[1]]),
        "may have 64 groups": lambda: grouped_gemm([x] * 65, [w] * 65),
        "float16 or bfloat16": lambda: grouped_gemm([x.float()], [w.float()]),
        r"b must have the shape \[2, 128, 128\]": lambda: batched_gemm(experts, experts),
        r"must be \[B, M, K\]": lambda: batched_gemm(x, w.T),
        "from -8 to 7": lambda: pack_int4x4(torch.tensor([8])),
        "uint8 from pack_int4x4": lambda: int4x4_gemm(x, nibbles),
        r"a must have the shape \[4, 64\]": lambda: int4x4_gemm(nibbles[:, 1:], nibbles),
        "out must be torch.int32": lambda: int4x4_gemm(nibbles, nibbles, out=randn(4, 4)),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()


def test_an_untuned_batch_goes_to_torch():
    assert Dispatcher().resolve(Problem(BatchedKey(64, 8192, batch=8), 16), H100) == Config("torch-bmm")


def test_a_list_has_one_key_however_it_is_spelt():
    assert GroupedKey(8, 32, bits=16, groups="8 X 16 + 4x32") == GroupedKey(8, 32, "fp16", 64, True, 16, 2, "4x32+8x16")


@given(st.integers(1, 50_000), st.sampled_from([1, 3, 8, 128]))
def test_tuning_deals_out_every_row_and_no_expert_loses_one_as_m_grows(m, experts):
    fewer, more = (GroupedKey(64, 128, experts=experts).row_counts(rows) for rows in (m, m + 1))
    assert (sum(fewer), len(fewer)) == (m, experts)
    assert sorted(b - a for a, b in zip(fewer, more, strict=True)) == [0] * (experts - 1) + [1]


@pytest.fixture(params=["int8", "experts", "list", "batched", "int4x4"])
def function(request, randn, device):
    """From [M, 128] to a result."""
    dense, counts = randn(3, 70, 128), torch.tensor([2, 0, 3], device=device)
    w8, experts, w4, nibbles = (
        quantize_int8(dense[0]),
        quantize_int4(dense),
        quantize_int4(dense[0]),
        pack_int4x4(randn(9, 512).sign()),
    )
    return {
        "int8": lambda x: int8_gemm(x, w8),
        "experts": lambda x: grouped_gemm(x, experts, counts, bias=dense[..., 0]),
        "list": lambda x: torch.cat(grouped_gemm([x, x[1:]], [w4, w4], bias=[None, dense[0, :, 0]])),
        "batched": lambda x: batched_gemm(x.expand(3, -1, -1), dense.mT),
        "int4x4": lambda x: int4x4_gemm(x.view(torch.uint8), nibbles),
    }[request.param]


def test_torch_compile_needs_one_graph_for_every_m(function, randn):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(randn(5, 128))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = randn(17, 128)
        assert torch.equal(compiled(x), function(x))


@pytest.mark.gpu
@pytest.mark.parametrize("device", [GPU])
def test_a_graph_replays_on_new_inputs(function, randn):
    x, graph = randn(9, 128), torch.cuda.CUDAGraph()
    function(x)  # cuBLAS cannot start up inside a capture.
    with torch.cuda.graph(graph):
        y = function(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, function(x))


@pytest.mark.gpu
def test_a_graph_follows_the_counts_on_the_device(monkeypatch):
    w, x = quantize_int4(torch.randn(8, 200, 384, device=GPU).half()), torch.randn(40, 384, device=GPU).half()
    counts, graph = torch.zeros(8, dtype=torch.int64, device=GPU), torch.cuda.CUDAGraph()
    warmup([w], max_m=40)
    monkeypatch.delattr(compiler, "build")
    with torch.cuda.graph(graph):
        y = grouped_gemm(x, w, counts)
    for split in ([5] * 8, [0, 0, 40, 0, 0, 0, 0, 0], [1, 0, 0, 17, 0, 0, 0, 22]):
        counts.copy_(torch.tensor(split))
        graph.replay()
        for own, rows, values in zip(y.split(split), x.split(split), w.dequantize(torch.float32), strict=True):
            assert_product(own, rows, values)
