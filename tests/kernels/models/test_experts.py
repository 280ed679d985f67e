import pytest
import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.models.codes import fuse, pack_experts
from gemmtune.kernels.models.experts import StackedLinear, routed_experts, swiglu
from tests.kernels.models.writers import Sample

EXPERTS, HIDDEN, WIDTH = 3, 128, 64


def stack(n, k, device, **options):
    """The first expert is symmetric and in order, so the others must bring it their zero points and orders."""
    samples = [Sample.random(n, k, symmetric=True), *(Sample.random(n, k, **options) for _ in range(EXPERTS - 1))]
    layer = StackedLinear(*pack_experts([each.codes for each in samples], None), torch.randn(EXPERTS, n) / 4)
    assert torch.equal(layer.dequantize(torch.float32), torch.stack([each.values for each in samples]))
    return layer.to(device)


@pytest.fixture(params=[{"symmetric": True}, {"act_order": True}], ids=["plain", "act_order"])
def stacks(request, device):
    return stack(2 * WIDTH, HIDDEN, device, **request.param), stack(HIDDEN, WIDTH, device, **request.param)


def routing(ids, device):
    ids = torch.tensor(ids, dtype=torch.int32, device=device).view(-1, 2)
    return torch.randn(len(ids), HIDDEN, device=device).half(), ids, torch.rand(ids.shape, device=device)


@pytest.mark.parametrize("ids", [[[2, 0], [0, 1], [1, 2]], [[1, 1]] * 3, [[-1, 2], [0, 7], [-1, -1]], []])
def test_each_token_gets_the_weighted_sum_of_its_experts(stacks, ids, device):
    (up, down), (x, topk_ids, weights) = stacks, routing(ids, device)
    expected = torch.zeros(x.shape, device=device)
    for token, slot in ((topk_ids >= 0) & (topk_ids < EXPERTS)).nonzero().tolist():
        expert = ids[token][slot]
        hidden = swiglu(up.dequantize(torch.float32)[expert] @ x[token].float() + up.bias[expert])
        expected[token] += weights[token, slot] * (down.dequantize(torch.float32)[expert] @ hidden + down.bias[expert])
    y = routed_experts(x, up, down, topk_ids, weights)
    torch.testing.assert_close(y, expected.half(), atol=0.002, rtol=0.002)


def test_it_compiles_to_one_graph(stacks, device):
    x, *routes = routing([[2, 0], [0, 1]], device)
    torch.compiler.reset()
    compiled = torch.compile(routed_experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, *stacks, *routes), routed_experts(x, *stacks, *routes))


@pytest.mark.gpu
def test_a_captured_graph_follows_new_routes():
    stacks = stack(2 * WIDTH, HIDDEN, "cuda"), stack(HIDDEN, WIDTH, "cuda")
    (x, ids, weights), graph = routing([[2, 0], [0, 1]], "cuda"), torch.cuda.CUDAGraph()
    routed_experts(x, *stacks, ids, weights)
    with torch.cuda.graph(graph):
        y = routed_experts(x, *stacks, ids, weights)
    ids.fill_(1)
    graph.replay()
    assert torch.equal(y, routed_experts(x, *stacks, ids, weights))


def test_parts_that_cannot_share_a_gemm_are_refused():
    with pytest.raises(InputError, match="differ in g_idx"):
        fuse([Sample.random(act_order=True).codes for _ in range(2)])
    with pytest.raises(InputError, match="the experts differ"):
        pack_experts([Sample.random(group=size).codes for size in (32, 64)], None)
