import copy
import io
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save
from torch import nn

from gemmtune.kernels import Int4Linear, warmup
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.models.codes import pack_codes
from gemmtune.kernels.models.formats import decode_compressed, decode_gptq
from gemmtune.kernels.models.linear import linear_for
from tests.kernels.models.writers import Sample, decoded
from tests.samples import assert_product

N, K = 72, 192
# Users keep such files. Never write this one again: a new layout adds a file, and this one must still open.
GOLDEN = Path(__file__).with_name("data") / "layout-1.safetensors"
GOLDEN_LAYERS = {  # N, K, group, dtype, symmetric, act-order
    "act_order": (72, 160, 32, torch.float16, False, True),
    "group_64": (8, 128, 64, torch.bfloat16, False, False),
    "group_128": (8, 256, 128, torch.float16, True, False),
    "per_channel": (8, 136, 136, torch.bfloat16, True, False),
}


def golden_sample(n, k, group, dtype, symmetric, act_order):
    """Arithmetic, since random numbers may change with torch."""

    def pattern(columns, modulus):
        return torch.arange(n * columns).view(n, columns) ** 2 % 1009 % modulus

    scales = ((pattern(k // group, 61) + 1) / 256).to(dtype)
    zeros = torch.full(scales.shape, 8) if symmetric else pattern(k // group, 16)
    return Sample(pattern(k, 16), scales, zeros, torch.arange(k) * (7 if act_order else 1) % k // group)


@pytest.fixture(params=[False, True], ids=["plain", "act_order"])
def layer(request):
    return decoded("gptq", Sample.random(N, K, act_order=request.param).tensors("gptq"), bias=torch.randn(N))


def assert_same(new, old):
    x = torch.randn(3, K).to(new.weight.device, old.weight.dtype)
    assert_product(new(x), x, old.dequantize(torch.float32).to(x.device), old.bias.to(x.device))


@pytest.mark.parametrize("name", GOLDEN_LAYERS)
def test_weights_saved_in_layout_1_still_open(name, device):
    n, k, _, dtype, *_ = GOLDEN_LAYERS[name]
    state = {key.partition(".")[2]: each for key, each in load_file(GOLDEN).items() if key.startswith(f"{name}.")}
    layer = Int4Linear(k, n, group_size=-1, dtype=dtype, device=device)
    layer.load_state_dict(state)
    values, x = golden_sample(*GOLDEN_LAYERS[name]).values.to(device), torch.randn(3, k).to(device, dtype)
    assert torch.equal(layer.dequantize(torch.float32), values)
    assert_product(layer(x), x, values, torch.arange(n, device=device))


def test_a_new_layer_gives_zeros():
    assert torch.equal(Int4Linear(128, 8)(torch.ones(2, 3, 128).half()), torch.zeros(2, 3, 8).half())


@pytest.mark.parametrize("zero_points", [False, True])
def test_from_linear_rounds_the_weights_and_keeps_the_bias(zero_points, device):
    linear, x = nn.Linear(K, N, device=device).half(), torch.randn(2, K, device=device).half()
    layer = Int4Linear.from_linear(linear, 64, zero_points=zero_points)
    assert (layer.dequantize() - linear.weight).abs().max() < linear.weight.abs().max() / 13
    warmup([layer.weight], max_m=2)
    assert_product(layer(x), x, layer.dequantize(torch.float32), linear.bias)


def pickled(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("store", [pickled, lambda state: load(save(state))], ids=["torch", "safetensors"])
def test_a_state_dict_brings_its_own_group_size_zero_points_and_order(layer, store, device):
    new = nn.Sequential(Int4Linear(K, N, group_size=64, device=device))
    new.load_state_dict(store(nn.Sequential(layer.to(device)).state_dict()))
    assert new[0].weight.key == layer.weight.key
    assert_same(new[0], layer)


def test_loading_drops_an_order_that_the_saved_layer_lacks(layer):
    plain = Int4Linear.from_linear(nn.Linear(K, N).half(), 32)
    layer.load_state_dict(plain.state_dict())
    assert_same(layer, plain)


def test_a_meta_layer_is_filled_by_assignment_or_after_to_empty(layer):
    assigned, emptied = (Int4Linear.from_linear(nn.Linear(K, N, device="meta").half(), 64) for _ in range(2))
    assigned.load_state_dict(layer.state_dict(), assign=True)
    emptied.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assert_same(assigned, layer)
    assert_same(emptied, layer)


def test_loading_keeps_the_layers_dtype(layer):
    new = Int4Linear(K, N, group_size=32, dtype=torch.bfloat16)
    new.load_state_dict(layer.state_dict())
    assert_same(new, layer.bfloat16())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickled(layer, weights_only=False)])
def test_a_copy_has_weights_of_its_own(layer, clone):
    new = clone(layer)
    assert_same(new, layer)
    new.packed.zero_()
    assert layer.dequantize().any()
    assert not new.dequantize().any()


def test_to_moves_the_layer_and_rounds_its_scales(device):
    sample, bias, x = Sample.random(act_order=True), torch.randn(N).half(), torch.randn(3, K).to(device, torch.bfloat16)
    model = nn.Sequential(decoded("gptq", sample.tensors("gptq"), bias=bias)).to(device, torch.bfloat16)
    sample.scales = sample.scales.bfloat16()
    assert_product(model(x), x, sample.values.to(device), bias.to(x))
    assert torch.equal(model.cpu()[0].dequantize(torch.float32), sample.values)


@pytest.mark.parametrize(("cast", "cause"), [(nn.Module.float, "float32"), (lambda it: it.type(torch.half), "type")])
def test_a_cast_without_a_kernel_is_refused_and_changes_nothing(layer, cast, cause):
    before = copy.deepcopy(layer)
    with pytest.raises(InputError, match=cause):
        cast(layer)
    assert_same(layer, before)


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("layout", lambda each: each + 1, "layout 2, not 1; upgrade"),
        ("layout", lambda each: each[:3], "damaged"),
        ("layout", lambda each: each - torch.tensor([0, 1, 0, 0, 0, 0]), "are 71x192, not 72x192"),
        ("layout", lambda each: None, "needs both"),
        ("packed", lambda each: each.half(), "not the packed form"),
        ("order", lambda each: torch.zeros(K).long(), "each of the 192 inputs once"),
        ("bias", lambda each: each[1:], "bias must have"),
    ],
)
def test_a_bad_state_dict_is_refused_by_layer_and_changes_nothing(layer, name, spoil, cause):
    model, before = nn.ModuleDict({"up": layer}), copy.deepcopy(layer)
    state = nn.ModuleDict({"up": Int4Linear(K, N, group_size=64)}).state_dict()
    with pytest.raises(InputError, match=f"^up: .*{cause}"):
        model.load_state_dict(state | {f"up.{name}": spoil(state.get(f"up.{name}"))})
    assert_same(layer, before)


def test_a_partial_state_dict_reports_what_is_missing(layer):
    assert "packed" in layer.load_state_dict({"bias": layer.bias}, strict=False).missing_keys


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (torch.zeros(2, K + 8).half(), r"shape \[..., 192\]"),
        (torch.zeros(2, K), "float32"),
        (torch.zeros(2, K, device="meta").half(), "x is on meta"),
    ],
)
def test_wrong_activations_are_refused(layer, x, cause):
    with pytest.raises(InputError, match=cause):
        layer(x)


def test_a_buffer_that_is_replaced_from_outside_is_used(layer):
    x = torch.randn(2, K).half()
    y = torch.func.functional_call(layer, {"packed": torch.zeros_like(layer.packed)}, x)
    assert torch.equal(y, layer.bias.expand(2, N))
    assert_product(layer(x), x, layer.dequantize(torch.float32), layer.bias)


def test_it_compiles_to_one_graph_and_exports(layer, device):
    x = torch.randn(3, K, device=device).half()
    expected = layer.to(device)(x)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    assert torch.equal(compiled(x), expected)
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), expected)


@pytest.mark.gpu
def test_a_captured_graph_sees_weights_that_are_loaded_later(layer):
    x, graph = torch.randn(4, K, device="cuda").half(), torch.cuda.CUDAGraph()
    layer.cuda()
    with torch.cuda.graph(graph):
        y = layer(x)
    sample, bias = Sample.random(N, K, act_order=layer.order is not None), torch.randn(N).half()
    layer.load_state_dict(decoded("gptq", sample.tensors("gptq"), bias=bias).state_dict())
    x.normal_()
    graph.replay()
    assert_product(y, x, sample.values.cuda(), bias.cuda())


def test_printing_a_layer_gives_its_form():
    form = "64x256 int4, dtype=fp16, group_size=128, zero_points=False, bias=True, act_order=False"
    assert repr(Int4Linear(256, 64)) == f"Int4Linear({form})"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_under_autocast_it_takes_float32_and_returns_the_autocast_dtype(layer, dtype, device):
    x = torch.randn(3, K, device=device)
    expected = layer.to(device)(x.half())
    with torch.autocast(device.type, dtype):
        y, from_half = layer(x), layer(x.half())
    assert y.dtype == dtype
    assert torch.equal(y, expected.to(dtype))
    assert torch.equal(from_half, expected)


@pytest.mark.parametrize("form", ["gptq", "gptq_v2", "compressed-tensors"])
def test_8_bit_words_give_a_layer_that_runs_compiles_and_saves(form, device):
    sample, bias = Sample.random(N, K, symmetric=True, act_order=form == "gptq", bits=8), torch.randn(N).half()
    stored = sample.tensors(form)
    if form == "compressed-tensors":
        codes = decode_compressed(stored["weight_packed"], stored["weight_scale"], None, None, None, bits=8)
    else:
        codes = decode_gptq(**stored, version=1 if form == "gptq" else 2, bits=8)
    layer, x = linear_for(*pack_codes(codes, None), bias).to(device), torch.randn(3, K, device=device).half()
    assert torch.equal(layer.dequantize(torch.float32).cpu(), sample.values)
    assert_product(layer(x), x, sample.values.to(device), bias.to(device))
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
    assert torch.equal(pickled(layer, weights_only=False)(x), layer(x))
    with pytest.raises(InputError, match="are int8, not int4"):
        Int4Linear(K, N, group_size=32).load_state_dict(layer.state_dict())
