"""How a checkpoint was quantised, from its config files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gemmtune.kernels.core.errors import InputError

GPTQ_FILE, AWQ_FILE = "quantize_config.json", "quant_config.json"  # Older checkpoints have only one of these.


@dataclass(frozen=True)
class Scheme:
    format: Literal["gptq", "gptq_v2", "awq", "compressed-tensors"]
    group_sizes: tuple[int, ...]
    needs: tuple[str, ...] = ()  # Tensors that the format may leave out, but these settings may not.


def read_scheme(folder: Path) -> Scheme:
    settings = _settings(folder)
    method = str(settings.get("quant_method")).lower()
    if method == "compressed-tensors":
        return _compressed(settings)
    if method not in ("gptq", "awq"):
        raise InputError(f"quant_method {method!r} is not supported; use a gptq, awq or compressed-tensors checkpoint")
    _require("bits", settings.get("bits", settings.get("w_bit")), 4)
    sizes = _group_sizes([settings.get("group_size", settings.get("q_group_size"))])
    if method == "awq":
        _require("version", str(settings.get("version") or settings.get("format") or "gemm").lower(), "gemm")
        return Scheme("awq", sizes)
    label = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    _require("checkpoint_format", "marlin" if settings.get("is_marlin_format") else label, "gptq", "gptq_v2")
    return Scheme("gptq" if label == "gptq" else "gptq_v2", sizes, ("g_idx",) if settings.get("desc_act") else ())


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _object(json.loads(path.read_bytes()), "its content")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path.name}: {error}") from None


def _settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, method in ((AWQ_FILE, "awq"), (GPTQ_FILE, "gptq")):
        if (folder / name).exists():
            settings = {"quant_method": method} | read_json(folder / name)
    if (folder / "config.json").exists():
        config = read_json(folder / "config.json")
        text = _object(config.get("text_config") or {}, "text_config")
        settings |= _object(
            config.get("quantization_config") or text.get("quantization_config") or {}, "quantization_config"
        )
    if not settings:
        raise InputError("no config.json here has a quantization_config; for an unquantised model, use swap_linears")
    return settings


def _compressed(settings: dict[str, Any]) -> Scheme:
    _require("format", settings.get("format"), "pack-quantized")
    if settings.get("transform_config"):
        raise InputError(
            "transform_config rotates the activations, which is not supported; use a checkpoint without it"
        )
    weights = []
    for name, group in _object(settings.get("config_groups"), "config_groups").items():
        each = _object(_object(group, name).get("weights"), f"{name}.weights")
        _require(f"{name}.weights.num_bits", each.get("num_bits"), 4)
        _require(f"{name}.weights.type", each.get("type", "int"), "int")
        _require(f"{name}.weights.strategy", each.get("strategy") or "group", "group", "channel")
        if group.get("input_activations") or group.get("output_activations"):
            raise InputError(f"{name} quantises activations, which is not supported; use a W4A16 checkpoint")
        weights.append(each)
    needs = []
    if all(each.get("symmetric") is False for each in weights):
        needs.append("weight_zero_point")
    if all(each.get("actorder") in ("group", True) for each in weights):
        needs.append("weight_g_idx")
    return Scheme("compressed-tensors", _group_sizes([each.get("group_size") for each in weights]), tuple(needs))


def _group_sizes(values: list[object]) -> tuple[int, ...]:
    return tuple(value for value in values if isinstance(value, int) and value > 0)


def _object(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a JSON object, not {type(value).__name__}")
    return value


def _require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise InputError(f"{name} is {value!r}; use a checkpoint where it is {' or '.join(map(repr, supported))}")
