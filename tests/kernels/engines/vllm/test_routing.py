"""The Triton kernels around the experts' GEMMs, on a GPU, or else in Triton's interpreter."""

import pytest
import torch

from gemmtune.kernels import quantize_int4
from gemmtune.kernels.models.experts import StackedLinear, routed_experts
from tests.samples import python

pytest.importorskip("triton")

EXPERTS = 5


def check(device):
    from gemmtune.kernels.engines.vllm import routing

    def stack(n, k, has_order):
        order = torch.rand(EXPERTS, k, device=device).argsort() if has_order else None
        return StackedLinear(quantize_int4(torch.randn(EXPERTS, n, k, device=device).half() / k**0.5, 32), order)

    torch.manual_seed(0)
    if device == "cpu":
        routing.BLOCK = 64  # The interpreter is slow, and this spans several blocks too.
    for tokens, top_k, has_order in [(1, 1, False), (3, 4, True), (routing.BLOCK // 3 + 2, 3, False)]:
        width, inner = routing.BLOCK + 32, routing.BLOCK * 3 // 2
        up, down = stack(2 * inner, width, has_order), stack(width, inner, has_order)
        x, weights = torch.randn(tokens, width, device=device).half(), torch.rand(tokens, top_k, device=device)
        ids = torch.randint(-1, EXPERTS + 1, (tokens, top_k), dtype=torch.int32, device=device)  # Some are no expert's.
        ids[0, 0] = 2
        found, expected = (each(x, up, down, ids, weights) for each in (routing.routed_experts, routed_experts))
        torch.testing.assert_close(found, expected, atol=5e-3, rtol=5e-3)


@pytest.mark.gpu
def test_the_kernels_match_plain_torch():
    check("cuda")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real kernels are tested on this machine")
def test_the_interpreted_kernels_match_plain_torch():
    python("-c", f"from {__name__} import check; check('cpu')", TRITON_INTERPRET="1")
