"""Tiny quantised checkpoints, each with the dense transformers model that it stands for."""

from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.kernels.models.writers import SETTINGS, Sample, save

GROUP = 64
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 256}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True}


@dataclass(frozen=True)
class Checkpoint:
    form: str = "gptq"
    symmetric: bool = True
    bits: int = 4
    act_order: bool = False
    experts: bool = False
    expert_size: int = 128
    uneven: bool = False  # One input of each layer moves to another group.
    seed: int = 0

    def write(self, folder):
        """Returns the model in fp32."""
        torch.manual_seed(self.seed)
        # Qwen2 has biases on q, k and v.
        experts = EXPERTS | {"moe_intermediate_size": self.expert_size}
        name, sizes = ("qwen3_moe", SIZES | experts) if self.experts else ("qwen2", SIZES)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **sizes, initializer_range=0.1))
        model.half().save_pretrained(folder / "dense")
        dense, stored, orders = load_file(folder / "dense" / "model.safetensors"), {}, {}
        for name, tensor in dense.items():
            if name.endswith("_proj.weight"):
                sample = self._sample(*tensor.shape, orders)
                dense[name] = sample.values.contiguous()
                stored |= {name.removesuffix("weight") + leaf: each for leaf, each in self._tensors(sample).items()}
            else:
                stored[name] = dense[name] = torch.randn_like(tensor) if name.endswith("bias") else tensor.clone()
        save_file(dense, folder / "dense" / "model.safetensors", {"format": "pt"})
        save(folder, stored, self._settings(), model.config.to_dict())
        return AutoModelForCausalLM.from_pretrained(folder / "dense", dtype=torch.float32)

    def _sample(self, n, k, orders):
        sample = Sample.random(n, k, GROUP, self.symmetric, self.act_order, self.bits)
        sample.scales *= 3
        if self.uneven:
            sample.g_idx[sample.g_idx.argmax()] = 0
        sample.g_idx = orders.setdefault(k, sample.g_idx)  # Fused layers share their order.
        return sample

    def _tensors(self, sample):
        tensors = {leaf: each.clone() for leaf, each in sample.tensors(self.form).items()}
        if self.form == "compressed-tensors" and self.symmetric:
            del tensors["weight_zero_point"]
        return tensors

    def _settings(self):
        if self.form == "compressed-tensors":
            weights = {"num_bits": self.bits, "type": "int", "strategy": "group", "group_size": GROUP}
            group = {"targets": ["Linear"], "weights": weights | {"symmetric": self.symmetric}}
            return SETTINGS[self.form] | {"config_groups": {"all": group}, "ignore": ["lm_head", "re:.*mlp.gate$"]}
        gptq = {"sym": True, "desc_act": self.act_order} if self.form == "gptq" else {}
        return SETTINGS[self.form] | {"bits": self.bits, "group_size": GROUP} | gptq
