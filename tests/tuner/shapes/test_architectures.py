"""Shapes against the modules that transformers builds. GEMMTUNE_TEST_ALL_MODELS=1 takes every causal-LM type."""

import os
import re
import warnings
from collections import Counter

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner.shapes.sources import read
from tests.tuner.shapes.configs import DEEPSEEK, DENSE, MIXTRAL, QWEN_MOE, WIDE_HEADS

# Between them: Conv1D, a subclass of Linear, transposed experts, routers that are linear layers, and encoders.
SAMPLE = ["gpt2", "falcon", "bert", "gpt_oss", "llama4_text", "phimoe", "nemotron_h", "gemma3", "git", "mamba"]
ENCODERS = re.compile(r"vision|visual|image|audio|multi_?modal|whisper_encoder|vq_adaptor")


def real_shapes(model, language_only=False):
    """The (N, K, experts) of its linear layers and experts, but for the head and the routers."""
    found, text = Counter(), model.config.get_text_config()
    has_experts = any("Expert" in type(each).__name__ for each in model.modules())
    for name, module in model.named_modules(remove_duplicate=False):
        is_router = has_experts and re.search(r"\.(gate|router|shared_expert_gate)(\.|$)", name)
        if is_router or module is model.get_output_embeddings() or (language_only and ENCODERS.search(name)):
            continue
        if isinstance(module, torch.nn.Linear):
            found[*module.weight.shape, 0] += 1
        elif isinstance(module, Conv1D):
            found[module.nf, module.nx, 0] += 1
        elif "Expert" in type(module).__name__:
            for weight in (each for each in module.parameters(recurse=False) if each.dim() == 3):
                is_transposed = getattr(module, "is_transposed", text.model_type == "llama4_text")
                found[*(weight.mT if is_transposed else weight).shape[1:], len(weight)] += 1
    return found


def listed(folder):
    """Also the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        shapes = read(folder, fused=False, fields={"group_size": -1})
    counts = {(each.key.n, each.key.k, each.key.fields.get("experts", 0)): each.count for each in shapes}
    return counts, " ".join(str(each.message) for each in caught)


def built(config, folder, auto=transformers.AutoModelForCausalLM):
    with torch.device("meta"):
        model = auto.from_config(config, attn_implementation="eager")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    return model


def outcome(kind, folder):
    try:
        model = built(transformers.AutoConfig.for_model(kind), folder)
    except Exception:  # Some types' defaults describe no model.
        model = None
        (folder / "config.json").write_text(f'{{"model_type": "{kind}"}}')
    try:
        found, warned = listed(folder)
    except InputError as error:
        return "refused" if kind in str(error) else f"refused without its name: {error}"
    if model is None:
        return "unchecked"
    expected = real_shapes(model, "only the language model" in warned)
    if "may be GEMMs" in warned:
        return "wrong" if Counter(found) - expected else "partial, and says so"
    return "right" if found == expected else "wrong"


@pytest.mark.parametrize("kind", SAMPLE)
def test_a_type_gives_the_shapes_and_counts_of_its_modules(kind, tmp_path):
    assert outcome(kind, tmp_path) == "right"


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("GEMMTUNE_TEST_ALL_MODELS"), reason="set GEMMTUNE_TEST_ALL_MODELS=1")
def test_nearly_every_causal_type_is_right_and_none_is_silently_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    kinds = {}
    for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        kinds.setdefault(outcome(kind, tmp_path), []).append(kind)
    for result, names in kinds.items():
        print(f"{len(names)} {result}" + ("" if result == "right" else f": {', '.join(names)}"))
    assert kinds.keys() <= {"right", "refused", "unchecked", "partial, and says so"}
    assert len(kinds["right"]) >= 180


@pytest.mark.parametrize("kind", ["t5", "whisper", "vit", "clip", "distilbert"])
def test_encoders_and_encoder_decoders_are_read_whole(kind, tmp_path):
    model = built(transformers.AutoConfig.for_model(kind), tmp_path, transformers.AutoModel)
    assert listed(tmp_path)[0] == real_shapes(model)


@pytest.mark.parametrize(
    "config",
    [DENSE, WIDE_HEADS | {"model_type": "qwen3"}, MIXTRAL, QWEN_MOE, DEEPSEEK, DEEPSEEK | {"q_lora_rank": None}],
    ids=lambda config: config["model_type"],
)
def test_a_config_reads_the_same_after_transformers_saves_it(source, tmp_path, config):
    model = built(transformers.AutoConfig.for_model(**config), tmp_path)
    assert listed(source(config))[0] == listed(tmp_path)[0] == real_shapes(model)


@pytest.mark.parametrize(("kind", "top_k"), [("gpt_oss", 4), ("llama4_text", 1), ("kimi_linear", 8)])
def test_top_k_is_found_however_it_is_spelt(source, kind, top_k):
    assert {each.top_k for each in read(source({"model_type": kind}), op="grouped")} == {top_k}


def test_matrices_that_are_not_understood_are_named(source):
    with pytest.warns(UserWarning, match=r"rel_attn\.q, .* may be GEMMs"):
        read(source({"model_type": "xlnet", "n_layer": 1}))
