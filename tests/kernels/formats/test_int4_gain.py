"""Symmetric int4 is decoded under a gain, which must change no bit, whatever the scales."""

import pytest
import torch

from gemmtune.kernels import Config, int4_gemm, pack_int4
from tests.samples import assert_product

N, GROUPS, SIZE = 128, 8, 128
CONFIGS = [
    Config("hopper-16x64x128-w1x2-s8", 2),
    Config("hopper-16x64x256-w1x1-s4"),
    Config("hopper-16x128x128-w1x1-s4"),
    Config("ampere-16x128x128-w1-s4"),
]


def weights(exponents, dtype, device):
    """With scales of either sign at these exponents, in any order, and some of zero."""
    torch.manual_seed(0)
    sizes = (1 + torch.rand(N, GROUPS)) * 2.0 ** torch.randint(*exponents, (N, GROUPS))
    scales = sizes * torch.tensor([0, *[-1, 1] * 4])[torch.randint(9, (N, GROUPS))]
    return pack_int4(torch.randint(16, (N, GROUPS * SIZE), device=device), scales.to(device, dtype))


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.instance)
@pytest.mark.parametrize(("dtype", "exponents"), [(torch.float16, (-25, 12)), (torch.bfloat16, (-62, 58))], ids=str)
def test_every_weight_is_rounded_once(hopper, config, dtype, exponents):
    w, picks = weights(exponents, dtype, hopper), torch.arange(16) * 65
    x = torch.eye(w.k, device=hopper, dtype=dtype)[picks]
    assert torch.equal(int4_gemm(x, w, config=config).T, w.dequantize()[:, picks])


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.instance)
def test_sums_and_their_bias_follow_a_gain_that_changes(hopper, config):
    w = weights((-14, 0), torch.float16, hopper)
    x, bias = (torch.randn(shape, device=hopper).half() for shape in ((9, w.k), (N,)))
    assert_product(int4_gemm(x, w, bias * 50, config=config), x, w.dequantize(), bias * 50)
