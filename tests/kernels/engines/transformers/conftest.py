import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.kernels.models.writers import SETTINGS, Sample

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "vocab_size": 96,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TEXT = SIZES | {"num_key_value_heads": 1, "head_dim": 64}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": TEXT | {"tie_word_embeddings": True},
    "qwen2": TEXT,  # It has biases.
    "gpt_neox": SIZES,  # Its head is renamed.
    "gpt2": SIZES,  # Conv1D
    "gemma3": {"text_config": TEXT, "vision_config": VISION | {"image_size": 28}, "mm_tokens_per_image": 1},
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 64},
    "gpt_oss": EXPERTS,  # Its experts are transposed and interleaved, with biases and an activation of their own.
}
LINEAR = re.compile(r"(?!.*vision).*\.(\w+_proj|w[123]|query_key_value|dense\w*)\.weight")


@torch.no_grad()
def logits(model):
    return model(torch.arange(3, 11, device=model.device)[None]).logits.float().cpu()


@pytest.fixture
def dense(transformers, tmp_path):
    """Saves a tiny model, and returns its folder."""

    def dense(kind="llama", dtype=torch.float16, **sizes):
        config = transformers.AutoConfig.for_model(kind, **MODELS[kind] | sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.data.normal_(std=0.05)
        model.save_pretrained(tmp_path / "dense")
        return tmp_path / "dense"

    return dense


@pytest.fixture
def checkpoint(dense, transformers):
    """Saves a quantised model under the names that its checkpoints use. Returns the folder, and the right logits."""

    def checkpoint(kind="llama", form="gptq", settings=(), **options):
        folder = dense(kind)
        state, quantised = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}, {}
        for name, weight in state.items():
            if LINEAR.fullmatch(name):
                sample = Sample.random(*weight.shape, **options)
                if form.startswith("gptq"):  # Layers with the same input share their order.
                    seed = torch.Generator().manual_seed(int(re.findall(r"\d+(?=\.\w+\.weight)|$", name)[0] or 0))
                    sample.g_idx = sample.g_idx[torch.randperm(len(sample.g_idx), generator=seed)]
                weight.copy_(sample.values)
                quantised |= {name.removesuffix("weight") + leaf: each for leaf, each in sample.tensors(form).items()}
            else:
                quantised[name] = weight
        save_file(state, folder / "model.safetensors")
        expected = logits(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
        save_file(quantised, folder / "model.safetensors")
        edit_config(folder, quantization_config=SETTINGS[form] | dict(settings))
        return folder, expected

    return checkpoint


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_tensors(folder, changes):
    state = load_file(folder / "model.safetensors") | changes
    save_file({name: each.clone() for name, each in state.items() if each is not None}, folder / "model.safetensors")
