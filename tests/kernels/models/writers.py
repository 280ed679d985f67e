"""Writes random weights in each format, for the cases that the libraries' recordings do not hold."""

import functools
import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file
from torch import nn

from gemmtune.kernels import Int4Linear
from gemmtune.kernels.models.codes import Codes

COMPRESSED_WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False}
SETTINGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": COMPRESSED_WEIGHTS}},
    },
}
SETTINGS["gptq_v2"] = SETTINGS["gptq"] | {"checkpoint_format": "gptq_v2"}


def words(codes, order=None, bits=4):
    """Fills each int32 with codes, along the rows."""
    count = 32 // bits
    runs = nn.functional.pad(codes, (0, -codes.shape[1] % count)).unflatten(1, (-1, count))
    return sum(runs[..., source] << bits * at for at, source in enumerate(order or range(count))).int().contiguous()


@dataclass
class Sample:
    q: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    g_idx: torch.Tensor
    bits: int = 4

    @classmethod
    def random(cls, n=72, k=192, group=32, symmetric=False, act_order=False, bits=4):
        scales = (torch.rand(n, -(-k // group)) / 200 + 0.002).half() / 2 ** (bits - 4)
        zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else torch.randint(5, 11, scales.shape)
        g_idx = (torch.randperm(k) if act_order else torch.arange(k)) // group
        return cls(torch.randint(2**bits, (n, k)), scales, zeros, g_idx.int(), bits)

    @property
    def codes(self):
        return Codes(self.q.byte(), self.scales, self.zeros, self.g_idx, self.bits)

    @property
    def values(self):
        return (self.q - self.zeros[:, self.g_idx]) * self.scales[:, self.g_idx].float()

    def tensors(self, form):
        pack = functools.partial(words, bits=self.bits)
        if form == "compressed-tensors":
            found = {"weight_packed": pack(self.q), "weight_zero_point": pack(self.zeros.T).T}
            found |= {"weight_scale": self.scales, "weight_shape": torch.tensor(self.q.shape)}
        elif form == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            found = {"qweight": words(self.q.T, order), "qzeros": words(self.zeros.T, order), "scales": self.scales.T}
        else:
            found = {"qweight": pack(self.q).T, "qzeros": pack(self.zeros.T - int(form == "gptq"))}
            found |= {"scales": self.scales.T, "g_idx": self.g_idx}
        return {name: tensor.contiguous() for name, tensor in found.items()}


def decoded(form, tensors, **options):
    if form == "compressed-tensors":
        return Int4Linear.from_compressed_tensors(**tensors, **options)
    if form == "awq":
        return Int4Linear.from_awq(**tensors, **options)
    return Int4Linear.from_gptq(**tensors, version=2 if form == "gptq_v2" else 1, **options)


def quantise(model, form, **options):
    """Gives the model's layers, but for its head, random 4-bit values, and returns its checkpoint's tensors."""
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, linear in model.named_modules():
        if isinstance(linear, nn.Linear) and name != "lm_head":
            sample = Sample.random(*linear.weight.shape, **{"act_order": form.startswith("gptq"), **options})
            linear.weight.data.copy_(sample.values)
            del state[f"{name}.weight"]
            state |= {f"{name}.{leaf}": tensor for leaf, tensor in sample.tensors(form).items()}
    return state


def save(folder, state, settings, config=None):
    save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({**(config or {}), "quantization_config": settings}))
    return folder
