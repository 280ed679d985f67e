import json

import huggingface_hub
import pytest

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.shapes.presets import PRESETS
from gemmtune.tuner.shapes.sources import read
from tests.tuner.shapes.configs import AWQ, DEEPSEEK, DENSE, GPTQ, MIXTRAL, compressed, quantized

ATTENTION = {"qkv_proj", "o_proj"}
MLP = {"gate_up_proj", "down_proj"}


def by_layer(shapes):
    return {name.rpartition(".")[2]: each for each in shapes for name in each.layers}


def sizes(shapes):
    return {name: (each.key.n, each.key.k) for each in shapes for name in each.layers}


@pytest.mark.parametrize("tp", [2, 4, 8])
def test_a_sharded_llama_gives_its_preset(source, tp):
    config = DENSE | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    found = sizes(read(source(config | {"num_key_value_heads": 8}), tp=[tp]))
    assert tuple(found.values()) == PRESETS[f"llama-3.1-70b-tp{tp}"]


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_ranks_that_outnumber_the_kv_heads_each_hold_one(source, kind):
    assert sizes(read(source(DENSE | {"model_type": kind}), tp="4"))["self_attn.qkv_proj"] == ((2 + 2) * 128, 1024)


def test_latent_attention_shards_only_what_has_heads(source):
    found = sizes(read(source(DEEPSEEK), tp="2"))
    assert found["self_attn.fused_qkv_a_proj"] == (768 + 256 + 32, 1024)
    assert found["self_attn.q_b_proj"] == (4 * 160, 768)
    assert found["self_attn.kv_b_proj"] == (4 * 320, 256)
    assert found["self_attn.o_proj"] == (1024, 4 * 192)
    assert found["mlp.experts.*.down_proj"] == (1024, 256)


def test_several_tp_sizes_are_merged(source):
    shapes = read(source(DEEPSEEK), tp="2, 1")
    assert by_layer(shapes)["fused_qkv_a_proj"].tp == (1, 2)
    assert [each.tp for each in shapes if "self_attn.q_b_proj" in each.layers] == [(1,), (2,)]


def test_experts_count_once_a_block(source):
    down = by_layer(read(source(MIXTRAL)))["w2"]
    assert (down.m, down.count, down.key.op, down.key.experts, down.key.top_k) == (None, 4, "moe", 4, 2)


def test_the_grouped_operation_takes_only_the_experts(source):
    assert set(by_layer(read(source(MIXTRAL), op="grouped", fields={"bits": 16}))) == {"gate_up_proj", "w2"}
    with pytest.raises(InputError, match="no GEMM to tune as grouped"):
        read(source(DENSE), op="grouped")


def test_8_bit_weights_tune_int8(source):
    assert {each.key.op for each in read(source(quantized(GPTQ | {"bits": 8})))} == {"int8"}


@pytest.mark.parametrize(
    ("settings", "group_size", "zero_points"),
    [
        (None, 128, False),
        (GPTQ | {"desc_act": True}, 64, False),
        (GPTQ | {"sym": False, "group_size": -1}, -1, True),
        (AWQ, 32, True),
        (GPTQ | {"group_size": 256}, 128, False),
        (GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}, 64, False),
        (AWQ | {"group_size": 64.0, "version": None}, 64, True),
        (compressed(), 32, False),
        (compressed(strategy="channel", group_size=None, symmetric=False), -1, True),
    ],
)
def test_the_key_comes_from_the_config(source, settings, group_size, zero_points):
    assert by_layer(read(source(quantized(settings))))["o_proj"].key == Int4Key(
        1024, 1024, "bf16", group_size, zero_points
    )


def test_the_older_name_of_the_quantisation_section_is_read(source):
    assert {each.key.group_size for each in read(source(DENSE | {"compression_config": compressed()}))} == {32}


def test_a_side_file_is_read_from_a_folder_and_from_the_hub(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(DENSE))
    side = tmp_path / "quantize_config.json"

    def download(model, name):
        if name == "quant_config.json":
            raise huggingface_hub.errors.EntryNotFoundError(name)
        if name == side.name:
            side.write_text(json.dumps({"bits": 4, "group_size": 32, "sym": False}))
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for place in ("owner/model", tmp_path, tmp_path / "config.json"):
        assert {(each.key.group_size, each.key.zero_points) for each in read(place)} == {(32, True)}


def test_targets_rank_as_in_the_library(source):
    def group(target, **weights):
        return compressed(**weights)["config_groups"]["group_0"] | {"targets": [target]}

    groups = [
        group("Linear", group_size=64),
        group("re:.*proj$"),
        group("re:.*down_proj$", num_bits=8),
        group("model.layers.0.mlp.down_proj", group_size=128),
    ]
    found = read(source(quantized(compressed() | {"config_groups": dict(zip("abcd", groups, strict=True))})))
    forms = {(each.key.op, each.key.group_size): each.count for each in found if "mlp.down_proj" in each.layers}
    assert forms == {("int4", 128): 1, ("int8", 32): 3}
    assert by_layer(found)["o_proj"].key.group_size == 32


@pytest.mark.parametrize("static", [{"static_groups": True}, {"meta": {"static_groups": True}}])
def test_static_groups_can_be_split_despite_act_order(source, static):
    assert by_layer(read(source(quantized(GPTQ | {"desc_act": True} | static)), tp=2))["o_proj"].key.k == 512


def test_a_group_that_a_shard_breaks_is_served_in_smaller_ones_for_that_layer_alone(source):
    config = quantized(AWQ | {"group_size": 128}, MIXTRAL | {"intermediate_size": 768})
    found = {name: (each.key.k, each.key.group_size) for name, each in by_layer(read(source(config), tp=4)).items()}
    assert found == {"qkv_proj": (1024, 128), "o_proj": (256, 128), "gate_up_proj": (1024, 128), "w2": (192, 64)}


def test_a_dense_models_group_shrinks_for_the_layers_whose_k_needs_it(source):
    found = by_layer(read(source(DENSE | {"intermediate_size": 384}), tp=2, fields={"group_size": 128}))
    assert {name for name, each in found.items() if each.key.group_size != 128} == {"down_proj"}
    assert (found["down_proj"].key.k, found["down_proj"].key.group_size) == (192, 64)


@pytest.mark.parametrize(
    ("config", "tp", "warning", "layers"),
    [
        (quantized(GPTQ | {"desc_act": True}), 2, "left out .*o_proj at tp 2.*act-order", {"qkv_proj", "gate_up_proj"}),
        (DENSE | {"intermediate_size": 1000}, 1, "left out mlp.down_proj.*no group size", {*ATTENTION, "gate_up_proj"}),
        ({"model_type": "bamba", "num_hidden_layers": 1}, 2, "left out mamba.in_proj.*sharded", MLP),
        ({"model_type": "t5", "num_layers": 1}, 1, r"whether a server fuses .*SelfAttention\.q", {*"qkvo", "wi", "wo"}),
    ],
)
def test_what_is_left_out_or_unsettled_is_named(source, config, tp, warning, layers):
    with pytest.warns(UserWarning, match=warning):
        assert set(by_layer(read(source(config), tp=tp))) == layers


def test_the_models_own_plan_shards_what_no_name_settles(source):
    with pytest.warns(UserWarning, match=r"whether a server fuses self_attn\.gate_proj"):
        found = sizes(read(source(DENSE | {"model_type": "afmoe", "head_dim": 128}), tp=2))
    assert found["self_attn.gate_proj"] == (512, 1024)


def test_sizes_that_a_config_leaves_out_are_transformers_defaults(source):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    with pytest.warns(UserWarning, match="only the language model"):
        found = read(source({"model_type": "gemma3", "text_config": text}), fused=False)
    expected = {(2048, 2560): 34, (1024, 2560): 68, (2560, 2048): 34, (10240, 2560): 68, (2560, 10240): 34}
    assert {(each.key.n, each.key.k): each.count for each in found} == expected


def test_blocks_may_differ_and_a_server_loads_keys_that_serve_as_values_twice(source):
    config = DENSE | {"model_type": "gemma4_text", "num_hidden_layers": 2, "hidden_size_per_layer_input": 0}
    config |= {"layer_types": ["sliding_attention", "full_attention"], "attention_k_eq_v": True}
    config |= {"head_dim": 64, "global_head_dim": 256, "num_global_key_value_heads": 1}
    config |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 704}

    def widths(name, fused):
        return [each.key.n for each in read(source(config), fused=fused) if name in each.layers]

    assert widths("self_attn.v_proj", False) == [2 * 64]
    assert widths("self_attn.qkv_proj", True) == [(8 + 2 * 2) * 64, (8 + 2 * 1) * 256]
    assert widths("experts.*.gate_up_proj", False) == [1408]


def test_an_ignore_list_may_hold_the_names_that_transformers_renames(source):
    found = read(source(quantized(compressed(["lm_head", r"re:.*block_sparse_moe\.experts\.\d+\.w\d"]), MIXTRAL)))
    assert set(by_layer(found)) == ATTENTION
    neox = {"model_type": "gpt_neox", "num_hidden_layers": 1}
    assert "lm_head" in by_layer(read(source(quantized(compressed([]), neox))))
    assert "lm_head" not in by_layer(read(source(quantized(compressed(["embed_out"]), neox))))


def test_leaving_mixtrals_gate_dense_leaves_its_experts_quantised(source):
    found = read(source(quantized(AWQ | {"modules_to_not_convert": ["gate"]}, MIXTRAL)))
    assert set(by_layer(found)) == {*ATTENTION, "gate_up_proj", "w2"}


def test_a_type_that_transformers_lacks_is_read_as_its_language_model_or_its_architecture(source):
    with pytest.warns(UserWarning, match="only the language model"):
        nested = read(source({"model_type": "mine", "text_config": DEEPSEEK | {"model_type": "kimi_k2"}}))
    named = read(source(DEEPSEEK | {"model_type": "mine", "architectures": ["DeepseekV3ForCausalLM"]}))
    assert nested == named == read(source(DEEPSEEK))


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    own = {"architectures": ["Own"], "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}}
    (tmp_path / "config.json").write_text(json.dumps(DENSE | own))
    with pytest.warns(UserWarning, match="never run; it is read as transformers' LlamaForCausalLM"):
        assert set(by_layer(read(tmp_path))) == ATTENTION | MLP


def test_given_fields_override_the_config(source):
    shapes = read(source(quantized(AWQ)), fields={"dtype": "fp16", "group_size": None, "zero_points": False})
    assert by_layer(shapes)["o_proj"].key == Int4Key(1024, 1024, "fp16", 32, False)


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        (GPTQ | {"lm_head": True}, {*ATTENTION, *MLP, "lm_head"}),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.o_proj"], ["mlp.down_proj"]]}, {"o_proj", "down_proj"}),
        (GPTQ | {"dynamic": {"-:.*mlp.*": {}}}, ATTENTION),
        (AWQ | {"dynamic": {"-:.*mlp.*": {}}}, ATTENTION),
        (GPTQ | {"quant_method": "auto-round", "extra_config": {".*mlp.*": {"bits": 16}}}, ATTENTION),
        (AWQ | {"modules_to_not_convert": ["self_attn"]}, MLP),
        (AWQ | {"modules_to_not_convert": ["k_proj"]}, {"q_proj", "v_proj", "o_proj", *MLP}),
        (compressed(["lm_head", "re:.*self_attn.*"]), MLP),
        (compressed([]), {*ATTENTION, *MLP, "lm_head"}),
    ],
)
def test_only_quantised_layers_are_listed(source, settings, layers):
    assert set(by_layer(read(source(quantized(settings))))) == layers


def test_one_block_can_differ(source):
    ignoring = quantized(compressed(["lm_head", "model.layers.2.mlp.down_proj"]))
    assert by_layer(read(source(ignoring)))["down_proj"].count == 3
    changing = quantized(GPTQ | {"dynamic": {r"+:.*\.0\.mlp\.down": {"group_size": 32}}})
    assert {each.key.group_size: each.count for each in read(source(changing)) if each.key.k == 3072} == {32: 1, 64: 3}


@pytest.mark.parametrize("inside", [True, False])
def test_a_multimodal_config_gives_its_language_model(source, inside):
    settings = compressed(["language_model.lm_head", r"re:language_model\.model.*mlp"])
    outer = {"model_type": "llava", "text_config": quantized(settings) if inside else DENSE}
    with pytest.warns(UserWarning, match="only the language model"):
        assert set(by_layer(read(source(outer if inside else quantized(settings, outer))))) == ATTENTION


@pytest.mark.parametrize(
    ("config", "tp", "cause"),
    [
        (DENSE | {"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}, None, "no model_type 'mine'.* never run"),
        ({"hidden_size": 64}, None, "needs a model_type"),
        (DENSE | {"intermediate_size": None}, None, "'intermediate_size' expected int, got NoneType"),
        (DENSE | {"hidden_size": 1024.5}, None, "'hidden_size' expected int.*1024.5"),
        (DENSE | {"num_hidden_layers": 10**9}, None, "num_hidden_layers .* 1 to 512"),
        ({"text_config": MIXTRAL | {"num_local_experts": 10**6}}, None, "text_config.num_local_experts .* 1 to 16384"),
        (DEEPSEEK | {"moe_layer_freq": 2}, None, "moe_layer_freq is 2"),
        ({"model_type": "ctrl", "n_layer": 1}, "2", "Wq at tp 2.* says how it is sharded"),
        (DENSE | {"per_layer_config": {"1": {"intermediate_size": 512}}}, None, "per_layer_config"),
        (DENSE, "3", "8 heads cannot be split among 3"),
        (DENSE | {"intermediate_size": 96}, "2", "down_proj at tp 2: .*K=48 breaks"),
        (quantized(GPTQ | {"bits": 3}), None, "3-bit"),
        (quantized(GPTQ | {"bits": 8, "sym": False}), None, "8-bit weights with zero points"),
        (quantized(GPTQ | {"group_size": 16}), None, "no kernel for groups of 16"),
        (quantized({"quant_method": "fp8"}), None, "'fp8'"),
        (quantized(compressed(type="float", group_size=64)), None, "4-bit float"),
        (quantized(compressed(num_bits=8, activations={"num_bits": 8})), None, "input_activations"),
        (quantized(compressed(["re:("])), None, "pattern '\\('"),
        (quantized(compressed(["re:.*"])), None, "no layer"),
        (quantized(compressed([r"re:.*experts\.3\."]), MIXTRAL), None, "not all quantised alike"),
        ('{\n"model_type": "llama",\n}', None, "line [23]: this is not valid JSON"),
        ('// mine\n{"model_type": "llama"}', None, "line 1: this is not valid JSON"),
        (DENSE, "0", "tp must be"),
        (DENSE, "1,two", "tp must be"),
    ],
)
def test_what_cannot_be_derived_is_refused_by_name(source, config, tp, cause):
    with pytest.raises(InputError, match=cause):
        read(source(config), tp=tp)


def test_a_folder_and_a_hub_id_give_their_config(source, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(DENSE))
    served = {("owner/Model-3.1", "config.json"): tmp_path / "config.json"}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *request: served[request])
    with pytest.warns(UserWarning, match="did not say whether it has a (hf_)?quant"):
        assert read(tmp_path) == read("owner/Model-3.1") == read(source(DENSE))
    with pytest.raises(InputError, match="owner/other is not a file, and the hub gave no"):
        read("owner/other")
    with pytest.raises(InputError, match=r"cannot read data/shapes\.csv"):
        read("data/shapes.csv")
