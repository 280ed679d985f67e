"""The operation that a command is about: one of gemmtune's, or the kernel that the user names."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.vllm_moe import VllmMoeKey

Kernel = str | os.PathLike[str] | Callable[..., Any]
DEFAULT_OP = "int4"


def operation(op: str, kernel: Kernel | None, folder: Path | None = None) -> str:
    """Imports `kernel`, whose file is relative to `folder`."""
    if kernel is None and op != VllmMoeKey.op:
        return op
    from gemmtune.kernels.ops.tunable import loading  # It imports torch.

    name = loading.load(op if kernel is None else kernel, folder).name
    if op not in (DEFAULT_OP, name):
        raise InputError(f"the kernel is the operation {name}; leave out op {op}")
    return name
