"""What the peers from vLLM share."""

import importlib.util
from typing import Any

import torch

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.cuda.devices import describe


def capability(device: torch.device) -> int:
    """The GPU's, or 0 without vLLM."""
    return describe(device).capability if importlib.util.find_spec("vllm") else 0


def scalar_type(key: DenseKey) -> Any:
    from vllm.scalar_type import scalar_types

    names = {"int4": "uint4" if key.zero_points else "uint4b8", "int8": "uint8b128", "mxfp4": "float4_e2m1f"}
    return getattr(scalar_types, names[key.op])
