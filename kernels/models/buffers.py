"""Buffers that a model computes and no checkpoint holds, such as rotary frequencies. The meta device loses them."""

import copy

import torch
from torch import nn

from gemmtune.kernels.core.errors import InputError


def recompute(model: nn.Module, name: str) -> torch.Tensor:
    """The value of a meta buffer, from the initialiser that a Hugging Face model has for the same purpose."""
    path, _, leaf = name.rpartition(".")
    parts = path.split(".")
    parents = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1))
    if initialise := next(filter(None, (getattr(each, "_init_weights", None) for each in parents)), None):
        results = []
        for filler in (0, 1):  # A buffer that the initialiser passes over keeps its filler, and so differs.
            module = copy.deepcopy(model.get_submodule(path))
            for each, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, each, torch.full_like(buffer, filler, device="cpu"))
            initialise(module)
            results.append(module.get_buffer(leaf))
        if torch.equal(*results):
            return results[0]
    raise InputError(f"the buffer {name} is on the meta device and not in the checkpoint; give it its value first")
