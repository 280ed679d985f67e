import json
from collections import OrderedDict

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from gemmtune.kernels import Int4Linear, load_checkpoint
from gemmtune.kernels.core.errors import InputError
from tests.kernels.models.writers import COMPRESSED_WEIGHTS, SETTINGS, Sample, quantise, save

GPTQ, AWQ, COMPRESSED = SETTINGS["gptq"], SETTINGS["awq"], SETTINGS["compressed-tensors"]
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False}


def model(device="cpu"):
    with torch.device(device):
        layers = {"embed": nn.Embedding(16, 64), "up": nn.Linear(64, 96), "down": nn.Linear(96, 64, bias=False)}
        net = nn.Sequential(OrderedDict(layers, lm_head=nn.Linear(64, 16, bias=False))).half()
    net.lm_head.weight = net.embed.weight
    return net


def assert_same(loaded, dense):
    assert torch.equal(loaded.up.dequantize().cpu(), dense.up.weight)
    tokens = torch.arange(16)
    logits = loaded(tokens.to(loaded.up.weight.device)).cpu()
    torch.testing.assert_close(logits, dense(tokens), atol=0.005, rtol=0.005)


def assert_refused(source, cause):
    net = model()
    before = net.embed.weight.clone()
    with pytest.raises(InputError, match=cause) as caught:
        load_checkpoint(net, source)
    assert "\n" not in str(caught.value)
    assert not any(isinstance(each, Int4Linear) for each in net)
    assert torch.equal(net.embed.weight, before)


@pytest.mark.parametrize("form", SETTINGS)
def test_each_format_fills_a_meta_model(form, tmp_path, device):
    state = quantise(dense := model(), form)
    del state["lm_head.weight"]
    net = model("meta")
    assert load_checkpoint(net, save(tmp_path, state, SETTINGS[form]), device=device) == ["down", "up"]
    assert net.lm_head.weight is net.embed.weight
    assert_same(net, dense)


def test_tensors_take_the_device_and_dtype_of_those_they_replace(tmp_path, device):
    save(tmp_path, quantise(model(), "gptq"), GPTQ)
    load_checkpoint(net := model(device).bfloat16(), tmp_path / "model.safetensors")
    assert {(each.weight.device, each.weight.dtype) for each in net} == {(device, torch.bfloat16)}


def test_tied_weights_part_if_the_checkpoint_gives_them_different_values(tmp_path):
    state = quantise(model(), "awq") | {"lm_head.weight": torch.ones(16, 64).half()}
    load_checkpoint(net := model(), save(tmp_path, state, AWQ))
    assert torch.equal(net.embed.weight, state["embed.weight"])
    assert torch.equal(net.lm_head.weight, state["lm_head.weight"])


def test_a_layer_may_span_the_shards_that_an_index_lists(tmp_path):
    state = quantise(dense := model(), "awq")
    (save(tmp_path, {"stray": torch.ones(1)}, AWQ) / "model.safetensors").rename(tmp_path / "other.safetensors")
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(state)}
    for file in set(files.values()):
        save_file({name: each for name, each in state.items() if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    load_checkpoint(net := model("meta"), tmp_path)
    assert_same(net, dense)
    (tmp_path / "part-1.safetensors").unlink()
    assert_refused(tmp_path, "cannot read part-1.safetensors")


@pytest.mark.parametrize(
    ("form", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_older_checkpoints_load_with_their_config_files_and_spare_tensors(form, file, settings, tmp_path):
    spare = {"down.bias": torch.zeros(64), "attention.rotary_emb.inv_freq": torch.ones(4)}
    save(tmp_path, quantise(dense := model(), form) | spare, None)
    (tmp_path / file).write_text(json.dumps(settings))
    load_checkpoint(net := model("meta"), tmp_path)
    assert_same(net, dense)


def test_a_hub_id_is_fetched_only_if_its_config_is_supported(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda _, **options: asked.append(options) or tmp_path)
    state = quantise(dense := model(), "gptq")
    save(tmp_path, state, GPTQ | {"bits": 8})
    assert_refused("owner/model", "^owner/model: bits is 8")
    assert asked == [{"allow_patterns": "*.json"}]
    save(tmp_path, state, GPTQ)
    load_checkpoint(net := model("meta"), "owner/model")
    assert_same(net, dense)


@pytest.mark.parametrize("kind", [OSError, Exception])  # The errors of httpx derive from no more than the second.
def test_a_hub_failure_is_one_line(kind, monkeypatch):
    def fail(*_, **__):
        raise kind("404 Client Error\nand a page of advice")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert_refused("owner/model", "the hub did not give it: 404 Client Error$")


def compressed(weights=(), **group):
    return COMPRESSED | {"config_groups": {"all": {"weights": COMPRESSED_WEIGHTS | dict(weights), **group}}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (None, "use swap_linears"),
        ("gptq", "must be a JSON object"),
        ({"quant_method": "fp8"}, "'fp8' is not supported"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation rotates"),
        (AWQ | {"rotation": "random"}, "rotation rotates"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config rotates"),
        (AUTO_ROUND | {"packing_format": "mlx"}, "packing_format is 'mlx'"),
        (AUTO_ROUND | {"act_bits": 8}, "quantises activations"),
        (GPTQ | {"bits": "four"}, "quantization_config: Expected `int`, got `str` - at `bits`"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ, "no place for down.g_idx"),
        (COMPRESSED, r"no tensor is named \*.weight_packed"),
        (COMPRESSED | {"format": "float-quantized"}, "format is 'float-quantized'"),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, "rotates"),
        (compressed({"num_bits": 8}), "num_bits is 8"),
        (compressed({"type": "float", "group_size": 64}), "4-bit float weights in groups of 64"),
        (compressed({"type": "float"}), "symmetric is False"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "groups of 32"),
        ({"quant_method": "mxfp4"}, r"no tensor is named \*_blocks"),
        (compressed({"num_bits": 8, "symmetric": True}, input_activations={"num_bits": 8}), "quantises activations"),
    ],
)
def test_settings_without_a_kernel_are_refused(settings, cause, tmp_path):
    assert_refused(save(tmp_path, quantise(model(), "gptq"), settings), cause)


@pytest.mark.parametrize(
    ("form", "changes", "cause"),
    [
        ("gptq", {"up.g_idx": None}, "up: the checkpoint lacks its g_idx"),
        ("gptq", {"up.bias": None}, "up: the checkpoint lacks its bias"),
        ("compressed-tensors", {"up.weight_zero_point": None}, "lacks its weight_zero_point"),
        ("compressed-tensors", {"up.weight_zero_point": torch.zeros(96, 2)}, "up: .* unpacked zero points"),
        ("awq", {"embed.weight": None, "lm_head.weight": None}, "lacks embed.weight"),
        ("awq", {"embed.weight": torch.ones(17, 64)}, r"embed.weight is .*\[17, 64\]"),
        ("awq", {"norm.weight": torch.ones(1)}, "no place for norm.weight"),
        ("awq", {"experts.0.qweight": torch.ones(1)}, "experts.0 is quantised, but the model has no such layer"),
        ("awq", {"embed.qweight": torch.ones(1)}, "has a Embedding there"),
        ("awq", {"up.qweight": Sample.random(96, 128).tensors("awq")["qweight"]}, "96x128 here but 96x64 in the model"),
    ],
)
def test_tensors_that_do_not_fit_the_model_are_refused(form, changes, cause, tmp_path):
    state = {name: each for name, each in (quantise(model(), form) | changes).items() if each is not None}
    assert_refused(save(tmp_path, state, SETTINGS[form]), cause)


@pytest.mark.parametrize("form", SETTINGS)
def test_a_short_last_group_is_served_exactly_in_smaller_ones(form, tmp_path):
    dense, net = (nn.Sequential(nn.Linear(192, 8)).half() for _ in range(2))
    settings = compressed({"group_size": 128}) if form == "compressed-tensors" else SETTINGS[form] | {"group_size": 128}
    load_checkpoint(net, save(tmp_path, quantise(dense, form, group=128), settings))
    assert net[0].weight.group_size == 64
    assert torch.equal(net[0].dequantize(), dense[0].weight)


def test_a_short_last_group_that_no_smaller_one_fits_is_refused(tmp_path):
    net = nn.Sequential(nn.Linear(144, 8)).half()
    save(tmp_path, quantise(net, "awq", group=128), AWQ | {"group_size": 128})
    with pytest.raises(InputError, match="group size 128 makes uneven groups of K=144"):
        load_checkpoint(net, tmp_path)


@pytest.mark.parametrize(
    ("packing", "form"), [("auto_round:auto_gptq", "gptq"), ("auto_round", "gptq_v2"), ("auto_round:auto_awq", "awq")]
)
def test_auto_round_loads_in_the_layout_that_it_names(packing, form, tmp_path):
    state = quantise(dense := model(), form, act_order=False)
    load_checkpoint(net := model("meta"), save(tmp_path, state, AUTO_ROUND | {"packing_format": packing}))
    assert_same(net, dense)


def test_compression_config_and_the_scales_of_a_kv_cache_load(tmp_path):
    state = quantise(dense := model(), "compressed-tensors") | {f"attn.{each}_scale": torch.ones(1) for each in "kv"}
    load_checkpoint(net := model("meta"), save(tmp_path, state, None, {"compression_config": COMPRESSED}))
    assert_same(net, dense)


def test_each_layer_has_its_own_bits(tmp_path):
    state = quantise(dense := model(), "gptq", symmetric=True)
    wide = Sample.random(96, 64, symmetric=True, bits=8)
    dense.up.weight.data.copy_(wide.values)
    state |= {f"up.{leaf}": each for leaf, each in wide.tensors("gptq").items()}
    load_checkpoint(net := model(), save(tmp_path, state, GPTQ | {"sym": True, "dynamic": {"+:up": {"bits": 8}}}))
    assert (net.up.weight.key.op, net.down.weight.key.op) == ("int8", "int4")
    assert_same(net, dense)


def test_a_single_file_outranks_a_stale_index(tmp_path):
    save(tmp_path, quantise(dense := model(), "awq"), AWQ)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "gone.safetensors"}}))
    load_checkpoint(net := model("meta"), tmp_path)
    assert_same(net, dense)


def test_missing_and_damaged_files_are_refused(tmp_path):
    assert_refused(tmp_path / "absent", "no such file or folder")
    weights = save(tmp_path, quantise(model(), "awq"), AWQ) / "model.safetensors"
    (tmp_path / "copy.safetensors").write_bytes(content := weights.read_bytes())
    assert_refused(tmp_path, "and another file")
    (tmp_path / "copy.safetensors").unlink()
    weights.write_bytes(content[:-9])
    assert_refused(tmp_path, "cannot read model.safetensors")
    weights.unlink()
    assert_refused(tmp_path, "holds no .safetensors file")
    (tmp_path / "config.json").write_text("{")
    assert_refused(tmp_path, "cannot read config.json")


def test_a_model_in_float32_or_with_a_lost_buffer_is_refused(tmp_path):
    save(tmp_path, quantise(model(), "awq"), AWQ)
    with pytest.raises(InputError, match="the model must be float16 or bfloat16"):
        load_checkpoint(model().float(), tmp_path)
    (net := model("meta")).register_buffer("mask", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(InputError, match="the buffer mask is on the meta device"):
        load_checkpoint(net, tmp_path)
