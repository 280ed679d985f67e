"""The transformers model that a config describes, on the meta device. No remote code runs, and nothing is fetched."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from huggingface_hub import constants

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.models.quantization.config import SECTIONS
from gemmtune.tuner.shapes.model.settings import Settings

MAX_BLOCKS, MAX_EXPERTS = 512, 1 << 14  # Doge's experts are rows of a table, and no GEMMs.
WAY_OUT = "list its layers in a table of N and K"
_SAME_AS = {"kimi_k2": "deepseek_v3"}  # Types that transformers lacks, though it has their layers.
# These would bring in other code, and no size depends on them.
_DROPPED = (*SECTIONS, "auto_map", "attn_implementation", "_attn_implementation", "dtype", "torch_dtype")
_SIZE = re.compile(r"(num|n|d)_\w+|\w+_(size|dim|rank)")
_LIMITS = {r"(num|n|encoder|decoder)_(\w+_)?(layers?|blocks)|depth": MAX_BLOCKS, r"(num|n)_(\w+_)?experts": MAX_EXPERTS}


def build(levels: Sequence[Settings]) -> tuple[Any, Settings]:
    """The outermost of the nested configs that transformers can build, and its model. `levels` runs outwards."""
    failures = []
    for level in reversed(levels):
        values = _plain(level)
        try:
            with _quiet_and_offline():
                return _model(values), level
        except InputError as error:
            failures.append(error)
        except Exception as error:  # A model's constructor may raise anything.
            cause = " ".join(str(error).split())[:300]
            kind = f"this {values.get('model_type')} config"
            failures.append(
                InputError(f"transformers cannot build {kind} ({type(error).__name__}: {cause}); mend it, or {WAY_OUT}")
            )
    raise failures[-1 if levels[0].has("model_type") else 0]


def named_class(values: Any) -> Any:
    """The class that wrote the config, if transformers has it."""
    names = values.get("architectures")
    found = (
        getattr(transformers, names[0], None)
        if isinstance(names, list) and names and isinstance(names[0], str)
        else None
    )
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _model(values: dict[str, Any]) -> Any:
    kind, writer = values.get("model_type", ""), named_class(values)
    if kind in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[kind]
    elif writer is not None:
        config_class = writer.config_class
    else:
        what = f"has no model_type {kind!r}, and a model's own code is never run" if kind else "needs a model_type"
        raise InputError(f"transformers {transformers.__version__} {what}; {WAY_OUT}")
    # Decoding copies the values, and gives back the infinities that JSON cannot hold.
    config = config_class.from_dict(
        config_class._decode_special_floats(values) | {"model_type": config_class.model_type}
    )
    text = config.get_text_config()
    model_class = writer if writer and writer.config_class in (config_class, type(text)) else _usual_class(config)
    if model_class.config_class is type(text) is not config_class:  # It is the language model alone.
        config = text
    with torch.device("meta"):
        return model_class._from_config(config, attn_implementation="eager")


def _usual_class(config: Any) -> Any:
    tasks = ["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"]
    if config.is_encoder_decoder:
        tasks = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", *tasks]
    for name in (*(f"MODEL_FOR_{task}_MAPPING" for task in tasks), "MODEL_MAPPING"):
        if found := getattr(transformers, name).get(type(config), None):
            return found[0] if isinstance(found, tuple) else found
    raise InputError(f"transformers has no model for model_type {config.model_type!r} alone; name it in architectures")


def _plain(settings: Settings) -> dict[str, Any]:
    """The values as transformers takes them. Refuses those that would take it minutes to build."""
    values = {name: value for name, value in settings.values.items() if name not in _DROPPED}
    for name, value in values.items():
        if isinstance(value, dict):
            values[name] = _plain(settings.section(name))
        elif isinstance(value, float) and value.is_integer() and _SIZE.fullmatch(name):
            values[name] = int(value)
        for pattern, limit in _LIMITS.items():
            if isinstance(value, int | float) and value > limit and re.fullmatch(pattern, name):
                raise settings.error(name, f"from 1 to {limit}")
    if settings.has("model_type"):
        kind = settings.get("model_type", str)
        values["model_type"] = _SAME_AS.get(kind, kind)
    if settings.values.get("moe_layer_freq", 1) != 1 and str(values.get("model_type")).startswith("deepseek"):
        raise settings.error("moe_layer_freq", "1, since implementations disagree on any other")
    if "vocab_size" in values:
        values.setdefault("pad_token_id", 0)  # The default may lie beyond a small vocabulary.
    return values


@contextlib.contextmanager
def _quiet_and_offline() -> Iterator[None]:
    """Some constructors ask the hub for a backbone or a kernel, and many warn of what only matters to a real model."""
    was_offline, verbosity = constants.HF_HUB_OFFLINE, transformers.logging.get_verbosity()
    constants.HF_HUB_OFFLINE = True
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
        transformers.logging.set_verbosity(verbosity)
