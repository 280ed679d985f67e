"""Tiny quantised checkpoints, each with the dense transformers model that it stands for."""

import re
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.kernels.models.library_writers import writer
from tests.kernels.models.writers import SETTINGS, Sample, save

GROUP = 64
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 256}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@dataclass(frozen=True)
class Checkpoint:
    form: str = "gptq"
    symmetric: bool = True
    bits: int = 4
    act_order: bool = False
    experts: bool = False
    expert_size: int = 128
    fp8: bool = False  # compressed-tensors' W4A8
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
        sample = Sample.random(n, k, 128 if self.fp8 else GROUP, self.symmetric, self.act_order, self.bits)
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
            if self.fp8:
                group["weights"]["group_size"] = 128
                group["input_activations"] = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
            return SETTINGS[self.form] | {"config_groups": {"all": group}, "ignore": ["lm_head", "re:.*mlp.gate$"]}
        gptq = {"sym": True, "desc_act": self.act_order} if self.form == "gptq" else {}
        return SETTINGS[self.form] | {"bits": self.bits, "group_size": GROUP} | gptq


@dataclass(frozen=True)
class Fp4Checkpoint:
    """Only its experts are quantised."""

    form: str  # gpt-oss, modelopt, or compressed-tensors' mxfp4 or nvfp4
    seed: int = 0

    def write(self, folder):
        torch.manual_seed(self.seed)
        # gpt-oss's three groups of I do not split evenly, so vLLM pads a rank's.
        own = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
        name, sizes = (
            ("gpt_oss", own) if self.form == "gpt-oss" else ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 64})
        )
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SIZES | sizes, initializer_range=0.1))
        model.bfloat16().save_pretrained(folder / "dense")
        dense, stored = load_file(folder / "dense" / "model.safetensors"), {}
        for name, tensor in dense.items():
            if ".experts." not in name or name.endswith("bias"):
                stored[name] = dense[name] = torch.randn_like(tensor) if name.endswith("bias") else tensor.clone()
                continue
            is_stack = tensor.dim() == 3
            values, leaves = self._sample(*(tensor.mT if is_stack else tensor).shape)
            dense[name] = (values.mT if is_stack else values).contiguous()
            stored |= {name.removesuffix("weight") + leaf: each for leaf, each in leaves.items()}
        save_file(dense, folder / "dense" / "model.safetensors", {"format": "pt"})
        save(folder, stored, self._settings(), model.config.to_dict())
        return AutoModelForCausalLM.from_pretrained(folder / "dense", dtype=torch.float32)

    def _sample(self, *shape):
        """The values, and the stored tensors by the ends of their names."""
        group = 32 if self.form in ("gpt-oss", "mxfp4") else 16
        codes = torch.randint(16, (*shape[:-1], shape[-1] // group, group), dtype=torch.uint8)
        pairs, values = codes[..., ::2] | codes[..., 1::2] << 4, torch.cat([E2M1, -E2M1])[codes.long()]
        exponents, factor = torch.randint(-6, -3, codes.shape[:-1]), (1 + torch.rand(())) / 2
        e8m0, e4m3, one = (exponents + 127).byte(), exponents.exp2().to(torch.float8_e4m3fn), torch.ones(())
        leaves = {
            "gpt-oss": {"_blocks": pairs, "_scales": e8m0},
            "mxfp4": {"weight_packed": pairs.flatten(-2), "weight_scale": e8m0},
            "nvfp4": {"weight_packed": pairs.flatten(-2), "weight_scale": e4m3, "weight_global_scale": 1 / factor},
            "modelopt": {
                "weight": pairs.flatten(-2),
                "weight_scale": e4m3,
                "weight_scale_2": factor,
                "input_scale": one,
            },
        }
        return (values * exponents.exp2()[..., None] * (factor if group == 16 else 1)).flatten(-2), leaves[self.form]

    def _settings(self):
        if self.form == "gpt-oss":
            return {"quant_method": "mxfp4"}
        if self.form == "modelopt":
            dense = ["lm_head", "model.layers.0.self_attn*", "model.layers.0.mlp.gate"]
            return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": dense}
        strategy, size = ("group", 32) if self.form == "mxfp4" else ("tensor_group", 16)
        weights = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": strategy, "group_size": size}
        weights["scale_dtype"] = "torch.uint8" if self.form == "mxfp4" else "torch.float8_e4m3fn"
        return SETTINGS["compressed-tensors"] | {
            "format": f"{self.form}-pack-quantized",
            "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head", "re:.*mlp.gate$", "re:.*self_attn.*"],
        }


@dataclass(frozen=True)
class LibraryCheckpoint:
    """A dense model's layers, in what compressed-tensors calls these presets."""

    attention: str
    gate_up: str
    down: str
    seed: int = 0

    def write(self, folder):
        torch.manual_seed(self.seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2", **SIZES, initializer_range=0.05)).half()
        presets = {
            "re:.*self_attn.*proj": self.attention,
            "re:.*(gate|up)_proj": self.gate_up,
            "re:.*down_proj": self.down,
        }
        writers, stored = {target: writer(name) for target, name in presets.items()}, {}
        for name, tensor in model.state_dict().items():
            own = next((each for target, each in writers.items() if re.match(rf"{target[3:]}\.weight", name)), None)
            if own is None:
                stored[name] = (tensor.normal_() if name.endswith("bias") else tensor).clone()
                continue
            leaves, values = own.write(tensor * (1 + torch.rand(()).item()))  # A fused layer's tensor scales differ.
            stored |= {name.removesuffix("weight") + leaf: each for leaf, each in leaves.items()}
            tensor.copy_(values)
        settings = writer(self.attention).settings
        if "config_groups" in settings:
            groups = {
                target: each.settings["config_groups"]["all"] | {"targets": [target], "format": each.format}
                for target, each in writers.items()
            }
            settings |= {"format": "mixed-precision", "config_groups": groups}
        folder.mkdir()
        save(
            folder,
            stored,
            settings,
            model.config.to_dict() | {"architectures": [type(model).__name__], "dtype": "float16"},
        )
        return model.float()
