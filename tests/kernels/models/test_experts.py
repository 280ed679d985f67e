import pytest
import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.models.codes import fuse, pack_experts
from gemmtune.kernels.models.experts import Gate, StackedLinear, routed_experts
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
    return torch.randn(len(ids), HIDDEN, device=device).half(), torch.rand(ids.shape, device=device), ids


@pytest.mark.parametrize("ids", [[[2, 0], [0, 1], [1, 2]], [[1, 1]] * 3, [[-1, 2], [0, 7], [-1, -1]], []])
def test_each_token_gets_the_weighted_sum_of_its_experts(stacks, ids, device):
    (up, down), (x, weights, topk_ids) = stacks, routing(ids, device)
    expected = torch.zeros(x.shape, device=device)
    for token, slot in ((topk_ids >= 0) & (topk_ids < EXPERTS)).nonzero().tolist():
        expert = ids[token][slot]
        gate, linear = (up.dequantize(torch.float32)[expert] @ x[token].float() + up.bias[expert]).chunk(2)
        hidden = gate * gate.sigmoid() * linear
        expected[token] += weights[token, slot] * (down.dequantize(torch.float32)[expert] @ hidden + down.bias[expert])
    y = routed_experts(x, up, down, weights, topk_ids)
    torch.testing.assert_close(y, expected.half(), atol=0.002, rtol=0.002)


def test_experts_take_the_activations_that_they_ask_for(emulated):
    (up, down), inputs = (stack(n, 128, "cpu") for n in (256, 128)), routing([[2, 0], [0, 1]], "cpu")
    plain = routed_experts(inputs[0], up, down, *inputs[1:])
    assert [each.ask_for("fp8") or each.key.activations for each in (up, down)] == ["fp8", "fp8"]
    assert 0 < (routed_experts(inputs[0], up, down, *inputs[1:]) - plain).norm() / plain.norm() < 0.01


def test_it_compiles_to_one_graph(stacks, device):
    x, *routes = routing([[2, 0], [0, 1]], device)
    torch.compiler.reset()
    compiled = torch.compile(routed_experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, *stacks, *routes), routed_experts(x, *stacks, *routes))


@pytest.mark.parametrize(
    ("kind", "settings", "gate"),
    [
        ("qwen3_moe", {}, Gate("silu")),
        ("qwen3_moe", {"hidden_act": "gelu"}, Gate()),
        ("gpt_oss", {}, Gate("swigluoai", interleaved=True)),
        ("gpt_oss", {"limit": 50.0}, Gate()),
    ],
)
def test_only_a_gate_that_equals_an_epilogues_is_fused(transformers, kind, settings, gate):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **settings)
    with torch.device("meta"):
        experts = transformers.AutoModel.from_config(config).layers[0].mlp.experts
    experts.limit = settings.get("limit", 7.0)  # Older releases of transformers do not take it from the config.
    assert Gate.of(experts) == gate


def test_parts_that_cannot_share_a_gemm_are_refused():
    with pytest.raises(InputError, match="differ in g_idx"):
        fuse([Sample.random(act_order=True).codes for _ in range(2)])
    with pytest.raises(InputError, match="the experts differ"):
        pack_experts([Sample.random(group=size).codes for size in (32, 64)], None)
