"""Registers operations with torch, for its compiler and tracers."""

from collections.abc import Callable
from typing import Any

import torch

from gemmtune.kernels.core.problem import Config


def define(name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`torch.library.custom_op` would wrap each call in more Python than the call itself has."""
    name = f"gemmtune::{name}"
    torch.library.define(
        name, torch.library.infer_schema(function, mutates_args=()), tags=[torch.Tag.pt2_compliant_tag]
    )
    torch.library.impl(name, "default", function)
    torch.library.register_fake(name, fake)
    return getattr(torch.ops.gemmtune, name.partition("::")[2]).default


def config_of(instance: str | None, kbatch: int) -> Config | None:
    """A custom op takes only plain values."""
    return None if instance is None else Config(instance, kbatch)
