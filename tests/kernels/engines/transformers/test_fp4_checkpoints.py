"""FP4 and W4A8 checkpoints, against their own libraries' decoding."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from gemmtune.kernels import from_pretrained, int4_gemm, load_checkpoint, quantize_fp4
from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner.shapes import loaded, sources
from tests.kernels.engines.transformers.conftest import LINEAR, edit_config, edit_tensors, logits
from tests.kernels.engines.transformers.test_pretrained import DOWN, assert_close, assert_round_trip, packed
from tests.kernels.models import writers
from tests.kernels.models.library_writers import GPT_OSS, MODELOPT, with_gpt_oss_experts, writer

pytestmark = pytest.mark.filterwarnings("ignore:.*weight-only")
RECORDING = Path(writers.__file__).with_name("data") / "nvidia_modelopt-0.49.0.safetensors"


@pytest.fixture
def written(dense, transformers):
    """Returns a checkpoint's folder, and the right logits."""

    def written(kind, name, **sizes):
        folder, library, stored = dense(kind, **sizes), writer(name), {}
        state = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        for name, weight in state.items():
            if LINEAR.fullmatch(name):
                tensors, values = library.write(weight * (1 + len(stored) % 3))  # Tensor scales differ.
                stored |= {name.removesuffix("weight") + leaf: each for leaf, each in tensors.items()}
                weight.copy_(values)
            else:
                stored[name] = weight
        save_file(state, folder / "model.safetensors")
        expected = logits(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
        save_file(stored, folder / "model.safetensors")
        edit_config(folder, quantization_config=library.settings)
        return folder, expected

    return written


@pytest.fixture
def gpt_oss(dense):
    folder = dense("gpt_oss", torch.bfloat16)
    save_file(with_gpt_oss_experts(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    edit_config(folder, quantization_config=GPT_OSS, dtype=None)  # As OpenAI's, it names no dtype.
    return folder


def assert_config_gives_its_keys(folder, model):
    assert {each.key for each in sources.read(folder, fused=False)} == {each.key for each in loaded.read(model)}


@pytest.mark.parametrize(
    ("kind", "name", "format", "notice"),
    [
        ("qwen2", "MXFP4A16", "mxfp4", None),
        ("qwen3_moe", "MXFP4", "mxfp4", "FP4"),
        ("mixtral", "NVFP4", "nvfp4", "FP4"),
        ("qwen3_moe", "ModelOpt", "nvfp4", "FP4"),
    ],
)
def test_a_checkpoint_loads_under_its_configs_keys_and_survives_saving(
    written, kind, name, format, notice, transformers, tmp_path, device
):
    folder, expected = written(kind, name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = from_pretrained(folder, device=device)
    notices = [str(each.message) for each in caught if "weight-only" in str(each.message)]
    assert [f"asks for {notice} activations" in each for each in notices] == [True] * bool(notice)
    assert {each.weight.format for each in packed(model).values()} == {format}
    assert_close(logits(model), expected)
    assert_config_gives_its_keys(folder, model)
    assert_round_trip(model, tmp_path / "saved", transformers, device)


@pytest.mark.parametrize("name", ["W4A8", "W4AFP8", "W4AFP8 pack-quantized"])
def test_a_w4a8_layer_has_the_librarys_values(name, tmp_path):
    library, model = writer(name), nn.Sequential(nn.Linear(256, 24, False)).half()
    tensors, values = library.write(model[0].weight.data)
    load_checkpoint(
        model, writers.save(tmp_path, {f"0.{leaf}": each for leaf, each in tensors.items()}, library.settings)
    )
    assert torch.equal(model[0].dequantize(), values)


def test_w4a8_takes_fp8_activations_where_there_is_a_kernel_and_says_so_elsewhere(written, tmp_path, request):
    folder, expected = written("qwen2", "W4AFP8", intermediate_size=128)
    with pytest.warns(UserWarning, match="asks for FP8 activations, but gemmtune runs it weight-only") as caught:
        model = from_pretrained(folder)
    assert len(caught) == 1
    assert_close(logits(model), expected)
    model.save_pretrained(tmp_path / "saved")

    request.getfixturevalue("emulated")
    assert_config_gives_its_keys(folder, model.to("cpu"))  # A move looks at the device again.
    layer, x = from_pretrained(tmp_path / "saved").get_submodule(DOWN), torch.randn(3, 128).half()
    assert layer.key.activations == "fp8"
    assert torch.equal(layer(x), int4_gemm(x, layer.weight, activations="fp8"))
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))


def test_gpt_oss_gives_transformers_logits(gpt_oss, transformers, tmp_path, device):
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(gpt_oss, **options).float()
    ours = from_pretrained(gpt_oss, device=device)
    assert_config_gives_its_keys(gpt_oss, ours)
    assert len(packed(ours)) == 4
    down = ours.model.layers[1].mlp.experts.down.dequantize(torch.float32)
    assert torch.equal(down.cpu(), theirs.model.layers[1].mlp.experts.down_proj.mT)
    assert_round_trip(ours, tmp_path / "saved", transformers, device)
    assert_close(logits(ours.half()), logits(theirs))


@pytest.mark.parametrize("is_old", [False, True])
def test_modelopts_own_tensors_decode_and_round_as_it_does(is_old, tmp_path):
    recorded = {name.rpartition(".")[2]: each for name, each in load_file(RECORDING).items()}
    original, decoded = recorded.pop("original"), recorded.pop("decoded")
    writers.save(tmp_path, {f"0.{leaf}": each for leaf, each in recorded.items()}, None if is_old else MODELOPT)
    if is_old:
        settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": None, "group_size": 16, "exclude_modules": []}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    load_checkpoint(model := nn.Sequential(nn.Linear(96, 32, False)).bfloat16(), tmp_path)
    assert torch.equal(model[0].dequantize(torch.float32), decoded)
    assert torch.equal(quantize_fp4(original, "nvfp4").dequantize(torch.float32), decoded)


@pytest.mark.parametrize(("kind", "format"), [("gpt_oss", "mxfp4"), ("qwen2", "nvfp4")])
def test_a_dense_model_is_rounded_as_it_loads(dense, kind, format, transformers):
    model = from_pretrained(folder := dense(kind), quantize=format)
    weight = transformers.AutoModelForCausalLM.from_pretrained(folder).model.layers[0].self_attn.o_proj.weight
    assert {each.weight.format for each in packed(model).values()} == {format}
    layer, x = model.model.layers[0].self_attn.o_proj, torch.randn(2, 128).half()
    assert torch.equal(layer.packed, quantize_fp4(weight, format).data)
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))


@pytest.mark.parametrize(
    ("name", "leaf", "tensor", "cause"),
    [
        ("NVFP4A16", "weight_global_scale", None, "lacks its weight_global_scale"),
        ("NVFP4A16", "weight_global_scale", torch.zeros(1), "tensor scale must be"),
        ("ModelOpt", "weight_scale_2", torch.ones(2), "must be one number"),
        ("ModelOpt", "pre_quant_scale", torch.ones(192), "no place for .*pre_quant_scale"),
        ("MXFP4A16", "weight_scale", torch.ones(128, 6), "scales must be uint8"),
        ("MXFP4A16", "weight_packed", torch.ones(128, 64).byte(), "128x128 here but 128x192"),
    ],
)
def test_a_damaged_layer_is_refused_by_name(written, name, leaf, tensor, cause):
    folder, _ = written("llama", name)
    edit_tensors(folder, {f"{DOWN}.{leaf}": tensor})
    with pytest.raises(InputError, match=cause) as refusal:
        from_pretrained(folder)
    assert DOWN in str(refusal.value)


def test_modelopts_stacked_experts_are_refused_by_name(dense):
    folder, stack = dense("gpt_oss"), "model.layers.0.mlp.experts.down_proj"
    edit_tensors(folder, {f"{stack}_weight_scale_2": torch.ones(())})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": MODELOPT}))
    with pytest.raises(InputError, match=f"{stack} is a stack of experts"):
        from_pretrained(folder)
