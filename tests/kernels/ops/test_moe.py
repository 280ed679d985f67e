"""`fused_moe` against a float64 layer, on the CPU, in the emulator and on a GPU."""

import json
from dataclasses import dataclass, replace

import pytest
import torch

from gemmtune.kernels import Config, fused_moe, quantize_fp4, quantize_int4, quantize_int8, set_batch_invariant
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.ops.moe import histogram, routes
from tests.samples import A100, H100

EXPERTS, HIDDEN = 5, 96
FORMATS = {
    "int4": lambda w: quantize_int4(w, 32),
    "int4 by channel": lambda w: quantize_int4(w, -1, zero_points=True),
    "int8": quantize_int8,
    "mxfp4": lambda w: quantize_fp4(w, "mxfp4"),
    "nvfp4": lambda w: quantize_fp4(w, "nvfp4"),
    "plain": lambda w: w,
}


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def anywhere(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    return torch.device(request.param.replace("emulated", "cpu"))


@dataclass
class Layer:
    x: torch.Tensor
    w13: object
    w2: object
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor
    w13_bias: torch.Tensor = None
    w2_bias: torch.Tensor = None
    activation: object = "silu"
    interleaved: bool = False
    expert_map: torch.Tensor = None
    activations: str = None

    @classmethod
    def random(cls, device, ids=None, format="int4", width=64, hidden=HIDDEN, dtype=torch.half, bias=False, **options):
        def randn(*shape):
            return torch.randn(shape, device=device).to(dtype)

        ids = torch.rand(11, EXPERTS).argsort()[:, :3] if ids is None else torch.as_tensor(ids, dtype=torch.int64)
        w13, w2 = randn(EXPERTS, 2 * width, hidden) * 4 / hidden**0.5, randn(EXPERTS, hidden, width) / width
        biases = (randn(EXPERTS, 2 * width), randn(EXPERTS, hidden)) if bias else (None, None)
        picks = torch.rand(ids.shape, device=device), ids.to(device, copy=True)
        return cls(randn(len(ids), hidden), FORMATS[format](w13), FORMATS[format](w2), *picks, *biases, **options)

    def __call__(self, function=fused_moe, **options):
        return function(**vars(self), **options)

    def expected(self):
        """One pick at a time."""
        w13, w2 = (w.double() if torch.is_tensor(w) else w.dequantize(torch.float64) for w in (self.w13, self.w2))
        experts = range(EXPERTS) if self.expert_map is None else self.expert_map.tolist()
        y = torch.zeros_like(self.x, dtype=torch.float64)
        for token, ids in enumerate(self.topk_ids.tolist()):
            for pick, chosen in enumerate(ids):
                if 0 <= chosen < len(experts) and 0 <= (e := experts[chosen]) < EXPERTS:
                    both = w13[e] @ self.x[token].double() + (0 if self.w13_bias is None else self.w13_bias[e])
                    row = w2[e] @ self._activate(both) + (0 if self.w2_bias is None else self.w2_bias[e])
                    y[token] += self.topk_weights[token, pick] * row
        return y

    def check(self, **options):
        y, expected = self(**options), self.expected()
        assert (y.dtype, y.shape) == (self.x.dtype, self.x.shape)
        assert ((y - expected).abs() <= 4 * torch.finfo(y.dtype).eps * expected.abs().amax(1, keepdim=True)).all()
        return y

    def _activate(self, both):
        if callable(self.activation):
            return self.activation(both)
        gate, up = both.view(-1, 2).T if self.interleaved else both.view(2, -1)
        if self.activation == "silu":
            return gate * gate.sigmoid() * up
        return gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid() * (up.clamp(-7, 7) + 1)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_weight_format_gives_the_weighted_sum(device, format, dtype):
    Layer.random(device, format=format, dtype=dtype, bias=True).check()


@pytest.mark.parametrize(
    "options",
    [
        {"width": 192},
        {"width": 96, "activation": "swigluoai"},
        {"width": 96, "activation": "swigluoai", "interleaved": True, "bias": True},
        {"width": 35, "hidden": 51, "format": "int4 by channel", "interleaved": True},
        {"activation": lambda both: both[..., :64].relu().square()},
    ],
    ids=["paired", "no whole tiles", "gpt-oss", "odd sizes", "a function"],
)
def test_gate_and_up_meet_at_any_width(anywhere, options):
    Layer.random(anywhere, **options).check()


def test_any_routing_is_safe(anywhere):
    wild = [[-1, 2], [0, EXPERTS], [-1, -1], [2**32 + 1, -(2**40)], [2**31 - 1, 4]]
    for ids in (torch.empty(0, 2), [[3, 3]] * 20, wild):
        layer = Layer.random(anywhere, ids, bias=True)
        layer.topk_weights[layer.topk_ids < 0] = torch.nan  # as padding may have
        layer.check()


def test_an_expert_map_leaves_out_other_ranks_experts(anywhere):
    expert_map = torch.tensor([-1, 0, 4, -1, 1, 99, 2, 3], dtype=torch.int32, device=anywhere)
    Layer.random(anywhere, torch.randint(-2, 10, (9, 3)), expert_map=expert_map).check()


@pytest.mark.parametrize(("tokens", "ids", "weights"), [(1, "int32", "bfloat16"), (700, "int64", "float32")])
def test_picks_are_sorted_by_expert_in_a_stable_order(anywhere, tokens, ids, weights):
    ids = torch.randint(-1, 4, (3, tokens), dtype=getattr(torch, ids), device=anywhere).T
    weights = torch.rand(tokens, 3, device=anywhere).to(getattr(torch, weights))
    found, experts = routes.route(ids, weights, None, 4), ids.flatten() % 5
    slots = experts.argsort(stable=True)
    assert found.counts.tolist() == experts.bincount(minlength=5)[:4].tolist()
    assert (found.slots.tolist(), found.tokens.tolist()) == (slots.tolist(), (slots // 3).tolist())
    assert torch.equal(found.weights, (weights * (ids >= 0)).flatten()[slots].float())


@pytest.mark.parametrize("gpu", [A100, H100], ids=["sm_80", "sm_90"])
def test_the_sort_and_the_sum_compile(gpu):
    pytest.importorskip("cuda.bindings")
    sort = routes.auxiliary("route", TOP_K=6, ID_BYTES=8, MAP_BYTES=4, WEIGHT_BYTES=2, BF16=0)
    assert sort.cubin(gpu)
    assert routes.auxiliary("sum_slots", TOP_K=32, VALUES=8, BF16=1).cubin(gpu)


def test_a_token_has_the_same_bits_in_any_batch(device):
    set_batch_invariant(True)
    layer = Layer.random(device, torch.rand(40, EXPERTS).argsort()[:, :3], hidden=1024, bias=True)
    whole = layer()
    for part in (slice(7, 8), slice(21, 40)):
        picks = {"topk_weights": layer.topk_weights[part], "topk_ids": layer.topk_ids[part]}
        assert torch.equal(replace(layer, x=layer.x[part], **picks)(), whole[part])


def test_fp8_activations_stay_near_the_16_bit_result(emulated):
    layer = Layer.random("cpu", format="mxfp4", bias=True, activations="fp8")
    error = (layer() - (expected := layer.expected())).norm() / expected.norm()
    assert 0.005 < error < 0.08


def test_views_may_be_passed_in_and_written_to(device):
    layer = Layer.random(device, bias=True)
    y, frame = layer(), torch.zeros(11, HIDDEN + 3, dtype=torch.half, device=device)
    views = {name: each.T.contiguous().T for name, each in vars(layer).items() if torch.is_tensor(each)}
    assert torch.equal(replace(layer, **views)(out=frame[:, 3:]), y)
    assert torch.equal(layer(out=layer.x), y)


def test_each_gemm_takes_its_own_config(bound):
    configs = Config("cpu-64x128x256", 1), Config("cpu-64x256x256", 2)
    Layer.random("cpu").check(config=configs)
    assert tuple(bound) == configs


@pytest.mark.parametrize("options", [{"bias": True}, {"format": "plain"}], ids=str)
def test_it_compiles_to_one_graph_for_any_number_of_tokens(device, options):
    torch.compiler.reset()
    compiled = torch.compile(fused_moe, fullgraph=True, dynamic=True, backend="aot_eager")
    layer = Layer.random(device, expert_map=torch.arange(EXPERTS, device=device).flip(0), **options)
    fewer = replace(layer, **{name: getattr(layer, name)[:7].clone() for name in ("x", "topk_weights", "topk_ids")})
    assert torch.equal(layer(compiled), layer())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(fewer(compiled), fewer())


@pytest.mark.gpu
def test_a_captured_graph_follows_new_routes_and_nothing_waits():
    layer, graph = Layer.random("cuda", bias=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer()
    layer.topk_ids.fill_(1)
    graph.replay()
    assert torch.equal(y, layer.check())


def test_the_routing_is_recorded_for_each_layer(device, tmp_path, monkeypatch):
    monkeypatch.setenv(histogram.VARIABLE, path := str(tmp_path / "routing.json"))
    layers = Layer.random(device, [[0, 1], [0, -1]]), Layer.random(device, [[4, 3]])
    for layer in (*layers, layers[0]):
        layer.check()
    for _ in range(2):
        histogram.recorder(path).flush()
    lines = (tmp_path / "routing.json").read_text().splitlines()
    assert list(map(json.loads, lines)) == [[4, 2, 0, 0, 0], [0, 0, 0, 1, 1]]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x[None], r"x must have the shape \[tokens, 96\]"),
        ("x", lambda x: x[:, :64], r"x must have the shape \[11, 96\]"),
        ("x", lambda x: x.bfloat16(), "w13 is for torch.float16"),
        ("w13", lambda w: None, "w13 must be packed weights or a tensor"),
        ("w2", lambda w: w.dequantize().mT, r"w13 must be \[E, 2I, K\] and w2 \[E, K, I\]"),
        ("w2_bias", lambda bias: bias[0], r"w2_bias must have the shape \[5, 96\]"),
        ("topk_ids", lambda ids: ids[:4], r"topk_ids must have the shape \[11, 3\]"),
        ("topk_ids", lambda ids: ids.float(), "topk_ids must be .* of torch.int32 or torch.int64"),
        ("topk_ids", lambda ids: ids[:, :0], "from 1 to 32 picks"),
        ("topk_weights", lambda weights: weights[:, :2], r"topk_weights must have the shape \[11, 3\]"),
        ("expert_map", lambda _: [0, 1], "expert_map must be a tensor"),
        ("activations", lambda _: "silu", "activations must be 'fp8'"),
        ("activations", lambda _: "fp8", "need a Hopper GPU"),
        ("activation", lambda _: "gelu", "activation must be 'silu', 'swigluoai' or a function"),
        ("activation", lambda _: torch.relu, r"the activation's result must have the shape \[33, 64\]"),
    ],
)
def test_a_mistake_is_named(name, change, message):
    layer = Layer.random("cpu", bias=True)
    with pytest.raises(InputError, match=message):
        replace(layer, **{name: change(getattr(layer, name))})()
