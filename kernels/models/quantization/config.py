"""Finds `quantization_config` among a checkpoint's files, and parses it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.models.quantization.compressed import CompressedTensors
from gemmtune.kernels.models.quantization.fp4 import GptOss, ModelOpt
from gemmtune.kernels.models.quantization.gptq import AutoRound, Awq, Gptq
from gemmtune.kernels.models.quantization.scheme import WAY_OUT, NoKernelError, Quantization

METHODS: Mapping[str, type[Quantization]] = {
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "compressed-tensors": CompressedTensors,
    "mxfp4": GptOss,
    "modelopt": ModelOpt,
    "modelopt-fp4": ModelOpt,
}
# Older checkpoints have only one of these.
SIDE_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq", "hf_quant_config.json": "modelopt"}
SECTIONS = ("quantization_config", "compression_config")  # Early compressed-tensors wrote the second.
NESTED = ("thinker_config", "text_config")  # The way down to a multimodal model's language model.
# What a model with packed layers saves. It names no quant_method, so transformers alone refuses it: an unknown one
# would get only a warning, and random weights.
PACKED = {"load_with": "gemmtune.kernels.from_pretrained"}
_OLD_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


def quantization_of(config: Mapping[str, Any], folder: Path | None = None) -> Quantization | None:
    """From a parsed config.json, which outranks the side files in `folder`. None for an unquantised model."""
    settings: dict[str, Any] = {}
    for name, method in SIDE_FILES.items():
        if folder is not None and (folder / name).exists():
            settings = {"quant_method": method} | read_json(folder / name)
    settings |= section_of(config)
    if not settings:
        return None
    if settings == PACKED:
        raise InputError("gemmtune saved this model packed; load it with from_pretrained, and pass the model to tune")
    method = str(settings.get("quant_method")).lower().replace("_", "-")
    if method not in METHODS:
        raise NoKernelError(f"quant_method {settings.get('quant_method')!r} is not supported; {WAY_OUT}")
    if METHODS[method] is ModelOpt and "quantization" in settings:  # Its own file has them one level down.
        settings = _object(settings["quantization"], "quantization") | settings
    try:
        named = {_OLD_NAMES.get(name, name): value for name, value in settings.items()}
        quantization = msgspec.convert(_without_nulls(named), METHODS[method], strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"quantization_config: {error}".replace("`$.", "`")) from None
    _ = quantization.usual  # Refuses weights without a kernel.
    return quantization


def section_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The innermost `quantization_config`, or nothing."""
    inner = (section_of(_object(config[name], name)) for name in NESTED if config.get(name))
    own = (_object(config[name], name) for name in SECTIONS if config.get(name))
    return next(filter(None, inner), None) or next(own, {})


def forget_quantization(config: object) -> None:
    """Takes every such section out of a transformers config."""
    for name in SECTIONS:
        vars(config).pop(name, None)
    for name in NESTED:
        if hasattr(inner := getattr(config, name, None), "to_dict"):
            forget_quantization(inner)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _object(
            json.loads(path.read_bytes()), "its content"
        )  # Configs may hold Infinity, which msgspec refuses.
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path.name}: {error}") from None


def _object(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a JSON object, not {type(value).__name__}")
    return value


def _without_nulls(value: object) -> object:
    """Writers spell a default as null."""
    if not isinstance(value, dict):
        return value
    return {name: _without_nulls(each) for name, each in value.items() if each is not None}
