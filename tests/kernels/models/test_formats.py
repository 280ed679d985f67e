import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from gemmtune.kernels import Int4Linear
from gemmtune.kernels.core.errors import InputError
from tests.kernels.models.writers import SETTINGS, Sample, decoded
from tests.samples import assert_product

pytestmark = pytest.mark.filterwarnings("error:GPTQ")
RECORDED = {
    "auto_gptq-0.7.1": ["gptq/symmetric", "gptq/asymmetric", "gptq/act_order", "gptq/per_channel"],
    "gptqmodel-7.7.0": ["gptq/symmetric", "gptq_v2/symmetric", "gptq_v2/zero_act_order"],
    "autoawq-0.2.9": ["awq/asymmetric"],
    "compressed_tensors-0.10.2": ["compressed-tensors/act_order"],
}


def recording(library, case):
    """What the library wrote, and the weights that it read back."""
    stored = load_file(Path(__file__).with_name("data") / f"{library}.safetensors")
    tensors = {name.removeprefix(f"{case}."): each for name, each in stored.items() if name.startswith(f"{case}.")}
    return tensors, tensors.pop("decoded")


@pytest.mark.parametrize(("library", "case"), [(name, case) for name, cases in RECORDED.items() for case in cases])
def test_decoding_equals_that_of_the_formats_own_library(library, case, device):
    tensors, expected = recording(library, case)
    layer = decoded(case.partition("/")[0], {name: each.to(device) for name, each in tensors.items()})
    assert torch.equal(layer.dequantize().cpu(), expected)
    assert layer.weight.zero_points == (library != "compressed_tensors-0.10.2" and not case.endswith("/symmetric"))
    x = torch.randn(5, layer.in_features, device=device).half()
    assert_product(layer(x), x, expected.to(device))


def test_a_v1_zero_point_of_0_is_read_as_gptqmodel_writes_it():
    tensors, expected = recording("gptqmodel-7.7.0", "gptq/zero_act_order")
    with pytest.warns(UserWarning, match="zero point of 0"):
        assert torch.equal(Int4Linear.from_gptq(**tensors).dequantize(), expected)


@pytest.mark.usefixtures("transformers")
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("n", "k", "group"), [(64, 256, 128), (21, 96, 32), (13, 100, None)])
def test_decoding_equals_that_of_compressed_tensors(n, k, group, symmetric):
    library = pytest.importorskip("compressed_tensors")
    settings = {"num_bits": 4, "symmetric": symmetric, "group_size": group, "strategy": "group" if group else "channel"}
    scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=settings)
    sample = Sample.random(n, k, group or k, symmetric)
    dense = {"weight": sample.values.half(), "weight_scale": sample.scales}
    dense["weight_zero_point"] = (sample.zeros - 8).to(torch.int8)
    tensors = library.PackedQuantizationCompressor.compress(dense, scheme)
    expected = library.PackedQuantizationCompressor.decompress(tensors, scheme)["weight"]
    assert torch.equal(expected, dense["weight"])
    assert torch.equal(Int4Linear.from_compressed_tensors(**tensors).dequantize(), expected)


@pytest.mark.parametrize("form", SETTINGS)
@pytest.mark.parametrize(("k", "group", "served"), [(256, 64, 64), (512, 256, 128), (192, 96, 32), (256, 256, -1)])
def test_a_group_size_is_served_exactly_by_the_largest_that_divides_it(form, k, group, served):
    sample = Sample.random(20, k, group, act_order=form.startswith("gptq"))
    layer = decoded(form, sample.tensors(form))
    assert layer.weight.group_size == served
    assert torch.equal(layer.dequantize(torch.float32), sample.values)


def test_older_compressed_tensors_have_plain_zero_points_and_an_unset_g_idx():
    sample = Sample.random()
    older = {"weight_zero_point": (sample.zeros - 8).to(torch.int8), "weight_g_idx": torch.full((192,), -1)}
    layer = Int4Linear.from_compressed_tensors(**sample.tensors("compressed-tensors") | older)
    assert layer.order is None
    assert torch.equal(layer.dequantize(torch.float32), sample.values)


def test_groups_in_their_natural_order_need_no_gather():
    assert decoded("gptq", Sample.random().tensors("gptq")).order is None


def test_scales_and_bias_take_the_dtype_asked_for():
    sample, bias, x = Sample.random(), torch.randn(72), torch.randn(3, 192).bfloat16()
    layer = decoded("awq", sample.tensors("awq"), bias=bias, dtype=torch.bfloat16)
    sample.scales = sample.scales.bfloat16()
    assert_product(layer(x), x, sample.values, bias.bfloat16())


@pytest.mark.parametrize(("written", "label"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_a_wrong_gptq_version_is_corrected_if_symmetric_and_else_reported(written, label):
    sample = Sample.random(symmetric=True)
    with pytest.warns(UserWarning, match="are read as that"):
        assert torch.equal(decoded(label, sample.tensors(written)).dequantize(torch.float32), sample.values)
    tensors = Sample.random(256, 256).tensors(written)
    with warnings.catch_warnings(record=True, action="always") as caught:
        decoded(written, tensors)
        decoded(label, tensors)
    assert ["off centre" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize(
    ("form", "name", "spoil", "cause"),
    [
        ("gptq", "qweight", lambda each: each.long(), "qweight is torch.int64"),
        ("gptq", "qzeros", lambda each: each.repeat(1, 2), "bit width"),
        ("gptq", "scales", lambda each: each.flatten(), "scales must be a matrix"),
        ("gptq", "scales", lambda each: each * torch.nan, "NaN"),
        ("gptq", "scales", lambda each: each.float(), "float16 or bfloat16"),
        ("gptq", "g_idx", lambda each: each + 1, "192 integers from 0 to 5"),
        ("gptq", "g_idx", lambda each: each.clamp(min=1), "uneven groups, of 0 to 64"),
        ("awq", "qweight", lambda each: each.T, "AWQ"),
        ("awq", "qweight", lambda each: each[:-1], "uneven groups"),
        ("awq", "qweight", lambda each: each[:96], "no kernel for group size 16"),
        ("awq", "bias", lambda each: torch.zeros(3), r"bias must have the shape \[72\]"),
        ("compressed-tensors", "weight_shape", lambda each: each.flip(0), "weight_shape must be"),
        ("compressed-tensors", "weight_packed", lambda each: each.repeat(1, 2), "bit width"),
        ("compressed-tensors", "weight_zero_point", lambda each: each.T, "weight_zero_point is"),
    ],
)
def test_bad_tensors_are_refused_in_one_line(form, name, spoil, cause):
    tensors = Sample.random().tensors(form)
    with pytest.raises(InputError, match=cause) as caught:
        decoded(form, tensors | {name: spoil(tensors.get(name))})
    assert "\n" not in str(caught.value)


def test_an_unknown_gptq_version_is_refused():
    with pytest.raises(InputError, match="1 or 2, not 3"):
        Int4Linear.from_gptq(**Sample.random().tensors("gptq"), version=3)
