"""A vLLM model loader that makes up weights, the same in every process."""

import zlib
from typing import Any

import torch
from torch import nn
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

LOAD_FORMAT = "gemmtune_random"


@register_model_loader(LOAD_FORMAT)
class RandomLoader(DummyModelLoader):  # type: ignore[misc]
    """vLLM's own dummy weights leave the codes unset, and are so small that every kernel's outputs would agree."""

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        bits, group_size = (model_config.hf_config.quantization_config[name] for name in ("bits", "group_size"))
        for name, parameter in model.named_parameters():
            data = parameter.data
            random = torch.Generator(data.device).manual_seed(zlib.crc32(name.encode()))
            if name.endswith(("qweight", "qzeros")) and not data.is_floating_point():
                data.view(torch.uint8).random_(0, 256, generator=random)
            elif name.endswith("scales"):
                # Either sign, or the codes' mean would swamp the signal. Each product then about halves its input.
                data.uniform_(-1, 1, generator=random).add_(data.sign() / 2)  # No quantiser gives scales near zero.
                data.mul_(2 / 2**bits / (data.shape[-2] * group_size) ** 0.5)
            elif name.endswith("g_idx"):
                data[:] = torch.randperm(data.shape[-1], generator=random, device=data.device) // group_size
            elif data.dim() == 2 and data.is_floating_point():
                data.normal_(0, 1 if "embed" in name else 2 / data.shape[1] ** 0.5, generator=random)
            else:
                data.fill_("norm" in name)
