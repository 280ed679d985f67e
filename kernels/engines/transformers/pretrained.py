"""`from_pretrained`. transformers takes seconds to import, so that waits for the first call."""

import copy
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.registry import plain_value
from gemmtune.kernels.engines.transformers.rounding import Rounding
from gemmtune.kernels.formats.tensors import TORCH_DTYPES
from gemmtune.kernels.models import hub
from gemmtune.kernels.models.checkpoint import loadable
from gemmtune.kernels.models.naming import naming
from gemmtune.kernels.models.quantization.config import SIDE_FILES, forget_quantization, section_of
from gemmtune.kernels.models.shadowing import import_the_real_kernels

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_UNSUPPORTED = ("quantization_config", "gguf_file", "tp_plan", "tp_size", "distributed_config")


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
    skip: str | Iterable[str] | None = None,
    **options: Any,
) -> Any:
    """A transformers model with packed layers, from a folder or a hub id.

    The checkpoint is GPTQ, AWQ, AutoRound, compressed-tensors, ModelOpt or gpt-oss, or was saved from such a model.
    With `quantize`, "int4", "int8", "mxfp4" or "nvfp4", it is a dense one, whose layers are rounded to nearest as they
    load; `group_size`, `zero_points` and `skip` are then those of `swap_linears`. `options`, such as `dtype` and
    `device_map`, go to transformers.
    """
    import_the_real_kernels()
    from gemmtune.kernels.engines.transformers import quantizer, rounded, stored  # noqa: F401 (They register themselves.)

    if quantize is None and (group_size is not None or zero_points or skip is not None):
        raise InputError("group_size, zero_points and skip apply only with quantize, such as quantize='int4'")
    if unsupported := [name for name in _UNSUPPORTED if options.get(name)]:
        raise InputError(f"from_pretrained does not support {unsupported[0]}; leave it out")
    rounding = None if quantize is None else Rounding.of(quantize, group_size, zero_points, skip)
    target, dtype = _device(device, options), _dtype(options.pop("dtype", None) or options.pop("torch_dtype", None))
    wants_info, name = options.pop("output_loading_info", False), os.path.expanduser(source)  # noqa: PTH111

    with naming(os.fspath(source)):
        config, folder, options = _config(name, options)
        settings = config.to_dict()
        quantization = loadable(settings, folder)
        if rounding and (quantization or section_of(settings)):
            raise InputError("it is quantised already; leave out quantize")
        forget_quantization(config)  # Otherwise transformers would hand the model to the format's own library.
        options |= {
            "quantization_config": quantizer.Request(rounding, quantization, target),
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,  # So that `finish` can refuse them by name.
        }
        with hub.one_line("transformers could not read it", hub.is_transport_error):
            model, info = _model_class(config, options).from_pretrained(name, config=config, dtype=dtype, **options)
        model.hf_quantizer.finish(model, info)
    if target is not None:
        model.to(target)
    return (model, info) if wants_info else model


def _device(device: torch.device | str | int | None, options: dict[str, Any]) -> torch.device | None:
    if device is None:
        return None
    if options.get("device_map") is not None:
        raise InputError("pass device or device_map, not both")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:  # torch's CPU build asserts.
        cause = str(error).partition("\n")[0]
        raise InputError(f"cannot use the device {device!r}: {cause}") from None


def _dtype(dtype: object) -> torch.dtype | str:
    if dtype is None or dtype == "auto":
        return "auto"
    if (name := plain_value("dtype", dtype)) not in TORCH_DTYPES:
        raise InputError(f"dtype must be float16 or bfloat16, not {dtype}")
    return TORCH_DTYPES[name]


def _config(name: str, options: dict[str, Any]) -> tuple[Any, Path, dict[str, Any]]:
    """The model's config, the folder of its config files, and the options that are not the config's own."""
    from transformers import AutoConfig, PreTrainedConfig
    from transformers.utils.hub import cached_file

    if not Path(name).is_dir() and "/" in name and not hub.is_hub_id(name):
        raise InputError("there is no such folder; name one, or a hub id such as owner/model")
    fetching = {each: options[each] for each in _HUB_OPTIONS if each in options}
    kept = {each: options[each] for each in ("trust_remote_code", "code_revision") if each in options} | fetching
    with hub.one_line("cannot read its config"):
        if (path := cached_file(name, "config.json", **fetching)) is None:
            raise InputError("it has no config.json; name a model's folder")
        if isinstance(given := options.pop("config", None), PreTrainedConfig):
            config = copy.deepcopy(given)
        else:
            config, options = AutoConfig.from_pretrained(given or name, return_unused_kwargs=True, **options)
        if not section_of(config.to_dict()):
            for each in SIDE_FILES:
                cached_file(name, each, _raise_exceptions_for_missing_entries=False, **fetching)
    return config, Path(path).parent, options | kept


def _model_class(config: Any, options: dict[str, Any]) -> Any:
    """The class that wrote the checkpoint, so that every tensor has its place."""
    import transformers

    is_remote = options.get("trust_remote_code") and hasattr(config, "auto_map")
    named = None if is_remote or not config.architectures else getattr(transformers, config.architectures[0], None)
    return named if getattr(named, "config_class", None) is type(config) else transformers.AutoModelForCausalLM
