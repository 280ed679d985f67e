"""What all the functions make of unusual tensors, and of torch's tracers."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gemmtune.kernels import (
    batched_gemm,
    grouped_gemm,
    int4_gemm,
    int4x4_gemm,
    int8_gemm,
    pack_int4,
    pack_int4x4,
    pack_int8,
    quantize_int4,
    quantize_int8,
    warmup,
)


@pytest.fixture(params=["int4", "int8", "experts", "list", "batched", "int4x4"])
def product(request, device):
    """A function of x and `out`, and a maker of its x."""
    dense, counts = torch.randn(2, 16, 128, device=device).half(), torch.tensor([2, 3], device=device)
    w4, w8, nibbles = quantize_int4(dense[0]), quantize_int8(dense[0]), pack_int4x4(dense[0].sign())

    def rows():
        return torch.randn(5, 128, device=device).half()

    return {
        "int4": (lambda x, out=None: int4_gemm(x, w4, out=out), rows),
        "int8": (lambda x, out=None: int8_gemm(x, w8, out=out), rows),
        "experts": (lambda x, out=None: grouped_gemm(x, dense, counts, out=out), rows),
        "list": (lambda x, out=None: grouped_gemm([x], [w4], out=[out])[0], rows),
        "batched": (lambda x, out=None: batched_gemm(x, dense[:1].mT, out=out), lambda: rows()[None]),
        "int4x4": (lambda x, out=None: int4x4_gemm(x, nibbles, out=out), lambda: pack_int4x4(rows().sign())),
    }[request.param]


def test_a_tracer_of_real_tensors_records_the_product(product):
    function, make = product
    traced, x = make_fx(lambda x: function(x))(make()), make()
    assert "gemmtune" in traced.code
    assert torch.equal(traced(x), function(x))


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused(product):
    function, make = product
    with pytest.raises(ValueError, match=r"use torch\.compile"):
        torch.jit.trace(lambda x: function(x), make())


@pytest.mark.parametrize("strided", [False, True])
def test_autograd_has_no_say_in_what_may_be_an_output(product, strided):
    function, make = product
    expected = function(x := make())

    def blank():
        return torch.zeros_like(expected).mT.contiguous().mT if strided else torch.zeros_like(expected)

    with torch.inference_mode():
        inferred = blank()
    for out in (inferred, blank().requires_grad_(expected.is_floating_point())):
        assert function(x, out) is out
        assert torch.equal(out, expected)


def test_operands_that_no_kernel_can_use_are_refused_by_name(product):
    function, make = product
    y = function(x := make())
    for cause, operands in {
        "must be a tensor, not a ndarray": (x, np.zeros(y.shape)),
        "must be a dense tensor": (x.to_sparse(),),
        "elements share memory": (x, y[..., :1, :].expand_as(y)),
    }.items():
        with pytest.raises(ValueError, match=cause):
            function(*operands)
    with pytest.raises(ValueError, match=r"ndarray|one x with stacked experts"):
        function(x.cpu().numpy())


def test_other_wrong_types_are_refused_by_name():
    weight, codes, scales = torch.randn(4, 128).half(), torch.ones(4, 128, dtype=torch.uint8), torch.ones(4, 1).half()
    for cause, call in {
        "q must be a tensor": lambda: pack_int8(codes.numpy(), scales),
        "zeros must be a tensor": lambda: pack_int4(codes, scales, 8),
        "values must be a tensor": lambda: pack_int4x4([1, 2]),
        "config must be a Config": lambda: int4_gemm(weight, quantize_int4(weight), config="cpu-64x128x256"),
        "a list of packed weights": lambda: warmup(quantize_int4(weight)),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()


def test_a_parameter_list_serves_as_a_list():
    x, ws = torch.randn(3, 32).half(), [torch.randn(n, 32).half() for n in (8, 5)]
    own, plain = grouped_gemm([x, x], torch.nn.ParameterList(ws)), grouped_gemm([x, x], ws)
    assert torch.equal(torch.cat(own, 1), torch.cat(plain, 1))
