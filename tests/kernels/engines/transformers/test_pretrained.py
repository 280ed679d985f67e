import json
import weakref

import pytest
import torch

from gemmtune.kernels import Int4Linear, from_pretrained, load_checkpoint, swap_linears
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.engines.transformers.rounding import Rounding
from gemmtune.kernels.models.layer import PackedLayer
from gemmtune.kernels.models.slots import slots
from gemmtune.tuner.shapes import loaded, sources
from gemmtune.tuner.shapes.request import Request
from tests.kernels.engines.transformers.conftest import TEXT, edit_config, edit_tensors, logits

DOWN = "model.layers.0.mlp.down_proj"
CHECKPOINTS = [
    ("llama", "gptq", 14),
    ("qwen2", "awq", 14),
    ("gpt_neox", "gptq_v2", 8),
    ("gemma3", "compressed-tensors", 14),
    ("mixtral", "gptq", 12),
    ("qwen3_moe", "compressed-tensors", 12),
    ("qwen3_moe", "awq", 12),
]


def packed(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, PackedLayer)}


def assert_close(found, expected):
    """fp16 rounding leaves a few thousandths. Rounding the weights to 4 bits gives over a tenth."""
    assert (found - expected).norm() < 0.01 * expected.norm()


def assert_round_trip(model, folder, transformers, device=None):
    model.save_pretrained(folder, max_shard_size="60KB")
    assert torch.equal(logits(from_pretrained(folder, device=device)), logits(model))
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(("kind", "form", "layers"), CHECKPOINTS)
def test_a_checkpoint_loads_and_survives_saving(checkpoint, kind, form, layers, transformers, tmp_path, device):
    folder, expected = checkpoint(kind, form)
    model = from_pretrained(folder, device=device)
    assert len(packed(model)) == layers
    assert {each.device for each in (*model.parameters(), *model.buffers())} == {device}
    assert_close(logits(model), expected)
    assert_round_trip(model, tmp_path / "saved", transformers, device)


@pytest.mark.parametrize(("kind", "form", "layers"), CHECKPOINTS[2:6])
def test_load_checkpoint_follows_renamed_tensors_and_stacked_experts(checkpoint, kind, form, layers, transformers):
    folder, expected = checkpoint(kind, form)
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
    assert sorted(load_checkpoint(model, folder)) == sorted(packed(model))
    assert len(packed(model)) == layers
    assert_close(logits(model), expected)


def test_8_bit_weights_load_under_the_keys_that_the_config_tunes(checkpoint, transformers, tmp_path, device):
    folder, expected = checkpoint("qwen2", "gptq", {"bits": 8, "sym": True}, bits=8, symmetric=True)
    model = from_pretrained(folder, device=device)
    assert_close(logits(model), expected)
    assert {each.key for each in loaded.read(model)} == {each.key for each in sources.read(folder, fused=False)}
    assert {each.key.op for each in loaded.read(model)} == {"int8"}
    assert_round_trip(model, tmp_path / "saved", transformers, device)


@pytest.mark.parametrize(
    ("kind", "quantize", "layers"),
    [
        ("llama", "int4", 14),
        ("qwen2", "int8", 14),
        ("gpt2", "int4", 8),
        ("mixtral", "int4", 12),
        ("gpt_oss", "int4", 12),
    ],
)
def test_a_dense_model_is_rounded_as_it_loads(dense, kind, quantize, layers, transformers, tmp_path, device):
    model = from_pretrained(folder := dense(kind), quantize=quantize, device=device)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for slot in slots(reference).values():
        if layer := packed(model).get(slot.name):
            weight, values = reference.get_parameter(slot.weight).data, layer.dequantize(torch.float32).cpu()
            weight = weight.mT if slot.transposed else weight
            assert (values - weight).norm() < weight.norm() * (0.15 if quantize == "int4" else 0.01)
            weight.copy_(values)
    assert len(packed(model)) == layers
    assert_close(logits(model), logits(reference))
    assert model.generate(torch.tensor([[3, 4]], device=device), min_new_tokens=2, max_new_tokens=2).shape == (1, 4)
    assert_round_trip(model, tmp_path / "saved", transformers, device)


def test_one_dense_weight_is_held_at_a_time(dense, monkeypatch):
    storages, alive, round_to_nearest = [], [], Rounding.round

    def watched(self, slot, weight):
        storages.append(weakref.ref(weight.untyped_storage()))
        alive.append(sum(each() is not None for each in storages))
        return round_to_nearest(self, slot, weight)

    monkeypatch.setattr(Rounding, "round", watched)
    from_pretrained(dense("mixtral", torch.float32), quantize="int4")  # The cast copies each out of the mapped file.
    assert alive == [1] * 12


@pytest.mark.gpu
@pytest.mark.parametrize("placement", [{"device": "cuda"}, {"device_map": "cuda"}])
def test_a_gpu_never_holds_the_dense_model(transformers, placement, tmp_path):
    config = transformers.LlamaConfig(**TEXT | {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8})
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = from_pretrained(tmp_path, quantize="int4", **placement)
    assert torch.cuda.max_memory_allocated() - before < (tmp_path / "model.safetensors").stat().st_size / 2
    assert_close(logits(model), logits(model.cpu()))


def test_the_problems_to_tune_are_those_that_the_model_calls(dense, tmp_path, monkeypatch):
    model = from_pretrained(dense("mixtral"), quantize="int4", zero_points=True, dtype="bfloat16")
    monkeypatch.setenv("GEMMTUNE_RECORD", str(tmp_path / "traffic.csv"))
    logits(model)
    called = {(each.key, each.m) for each in sources.read(tmp_path / "traffic.csv")}
    assert {(each.problem.key, each.problem.m) for each in Request(shapes=model, m=8).cells()} == called
    assert {(key.op, m) for key, m in called} == {("int4", 8), ("moe", 8)}


def test_the_options_reach_each_layer_and_a_group_shrinks_to_fit_k(dense):
    model = from_pretrained(dense("mixtral"), quantize="int4", zero_points=True, skip="[qkv]_proj", dtype="bfloat16")
    forms = {(each.key.k, each.key.group_size, each.key.dtype, each.key.zero_points) for each in packed(model).values()}
    assert forms == {(128, 128, "bf16", True), (192, 64, "bf16", True)}
    assert len(packed(model)) == 6


@pytest.mark.parametrize("kind", ["gpt_neox", "gemma3", "mixtral"])
def test_a_swapped_model_survives_saving(dense, kind, transformers, tmp_path, recwarn):
    swap_linears(model := transformers.AutoModelForCausalLM.from_pretrained(dense(kind)), 32)
    assert any("stay dense" in str(each.message) for each in recwarn) == (kind == "mixtral")
    assert_round_trip(model, tmp_path / "saved", transformers)


def test_a_folder_that_the_first_release_saved_loads(dense, transformers, tmp_path):
    """It has the config of the dense model, and the names of that model's checkpoints."""
    model = transformers.AutoModelForCausalLM.from_pretrained(dense("gemma3"))
    for name, linear in list(model.named_modules()):
        if "language_model" in name and isinstance(linear, torch.nn.Linear):
            model.set_submodule(name, Int4Linear.from_linear(linear, 64))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


def test_the_generation_config_and_other_keywords_are_kept(checkpoint, tmp_path):
    folder, _ = checkpoint()
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3, "eos_token_id": [5, 6]}))
    model, info = from_pretrained(folder, attn_implementation="eager", rms_norm_eps=0.5, output_loading_info=True)
    assert (model.config._attn_implementation, model.config.rms_norm_eps, model.training) == ("eager", 0.5, False)
    assert not any(info.values())
    model.save_pretrained(tmp_path / "saved")
    assert from_pretrained(tmp_path / "saved").generation_config.eos_token_id == [5, 6]


def test_a_side_file_is_enough(checkpoint):
    folder, expected = checkpoint()
    edit_config(folder, quantization_config=None)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "sym": False}))
    assert_close(logits(from_pretrained(folder)), expected)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_device_map_places_the_layers_and_may_offload_only_dense_ones(checkpoint, dense, quantize, tmp_path, device):
    pytest.importorskip("accelerate")
    folder = dense("mixtral") if quantize else checkpoint("mixtral")[0]
    expected, options = logits(from_pretrained(folder, quantize=quantize)), {"offload_folder": tmp_path / "spill"}
    for device_map in ("auto", str(device), {"model": str(device), "lm_head": "disk"}):
        model = from_pretrained(folder, quantize=quantize, device_map=device_map, **options)
        assert device_map == "auto" or {each.packed.device for each in packed(model).values()} == {device}
        assert_close(logits(model), expected)
    with pytest.raises(InputError, match=r"cannot be offloaded, and model.layers.0.* would go to disk"):
        from_pretrained(folder, quantize=quantize, device_map={"model": "disk", "lm_head": "cpu"}, **options)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_an_automatic_device_map_counts_packed_bytes(checkpoint, dense, quantize, tmp_path):
    """The model takes 1.4 MB dense, and under 0.5 MB packed."""
    pytest.importorskip("accelerate")
    folder = dense("mixtral") if quantize else checkpoint("mixtral")[0]
    options = {"quantize": quantize, "device_map": "sequential", "offload_folder": tmp_path / "spill"}
    assert len(packed(from_pretrained(folder, max_memory={"cpu": 900_000}, **options))) == 12
    with pytest.raises(InputError, match="cannot be offloaded"):
        from_pretrained(folder, max_memory={"cpu": 300_000}, **options)


def assert_refused(cause, *arguments, **options):
    with pytest.raises(InputError, match=cause) as caught:
        from_pretrained(*arguments, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("llama", {"model.norm.weight": None}, "lacks model.norm.weight"),
        ("llama", {f"{DOWN}.qweight": None}, f"lacks {DOWN}.weight|no place for {DOWN}"),
        ("llama", {f"{DOWN}.qzeros": None}, "down_proj: the checkpoint lacks its qzeros"),
        ("llama", {f"{DOWN}.input_scale": torch.ones(1)}, "no place for .*input_scale"),
        ("llama", {"model.layers.0.mlp.act.scales": torch.ones(192)}, "no place for .*act.scales"),
        ("llama", {"model.norm.weight": torch.ones(1)}, r"model.norm.weight is \[1\] here"),
        ("qwen2", {"model.layers.0.self_attn.q_proj.bias": None}, "lacks its bias"),
        ("qwen3_moe", {"model.layers.1.mlp.experts.2.up_proj.qweight": None}, "7 quantised layers, not 8|no place"),
    ],
)
def test_tensors_that_would_give_wrong_results_are_refused(checkpoint, kind, changes, cause):
    folder, _ = checkpoint(kind)
    edit_tensors(folder, changes)
    assert_refused(cause, folder)


def test_settings_that_would_give_wrong_results_are_refused(checkpoint):
    folder, _ = checkpoint()
    assert_refused("quantised already", folder, quantize="int4")
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4, "rotation": "hadamard"})
    assert_refused("rotation rotates", folder)


def test_a_dense_weight_that_cannot_be_rounded_is_named(dense):
    edit_tensors(folder := dense(), {f"{DOWN}.weight": torch.full((128, 192), torch.nan)})
    assert_refused("down_proj.weight: .*NaN", folder, quantize="int4")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, r"from_pretrained\(quantize='int4'\)"),
        ({"group_size": 64}, "only with quantize"),
        ({"quantize": "int3"}, "quantize must be 'int4' or 'int8'"),
        ({"quantize": "int4", "group_size": 48}, "must be 32, 64, 128 or -1"),
        ({"quantize": "int8", "zero_points": True}, "int8 weights with zero points"),
        ({"quantize": "int4", "skip": "nothing"}, "matches no"),
        ({"quantize": "int4", "dtype": torch.float32}, "float16 or bfloat16"),
        ({"quantize": "int4", "device": "cuda:99"}, "cannot use the device"),
        ({"quantize": "int4", "device": "cpu", "device_map": "auto"}, "not both"),
    ],
)
def test_bad_options_are_refused(dense, options, cause):
    assert_refused(cause, dense(), **options)


def test_missing_and_damaged_files_are_refused(checkpoint, tmp_path):
    assert_refused("no such folder", tmp_path / "absent")
    assert_refused("config.json", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama", "vocab_size": "many"}')
    assert_refused("'vocab_size' expected int", tmp_path)
    weights = checkpoint()[0] / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert_refused("cannot read model.safetensors", weights.parent)
    weights.unlink()
    assert_refused("no file named", weights.parent)


def test_swapping_a_model_that_transformers_loaded_quantised_names_the_way(checkpoint, transformers):
    pytest.importorskip("compressed_tensors")
    folder, _ = checkpoint("qwen2", "compressed-tensors", {"quantization_status": "compressed"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(InputError, match=r"load it with gemmtune\.kernels\.from_pretrained"):
        swap_linears(model)
