"""Hugging Face configs: the GEMMs that a model's language layers run on one rank."""

import json
import re
from collections.abc import Sequence

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.registry import field_types
from gemmtune.kernels.core.keys.vllm_moe import VllmMoeKey
from gemmtune.kernels.models.quantization.config import NESTED, quantization_of
from gemmtune.kernels.models.quantization.fp4 import GptOss
from gemmtune.kernels.models.quantization.scheme import (
    WAY_OUT,
    NoKernelError,
    Quantization,
    Scheme,
    exact_group,
    weight_only_notice,
)
from gemmtune.kernels.models.shadowing import import_the_real_kernels
from gemmtune.tuner.shapes import cells
from gemmtune.tuner.shapes.counted import CountedShape, KeyMaker
from gemmtune.tuner.shapes.document import Document
from gemmtune.tuner.shapes.model import experts, gemms
from gemmtune.tuner.shapes.model.settings import Settings


def recognises(text: str) -> bool:
    """Also under a comment or a Markdown fence, so that the refusal is about JSON and not about a table's header."""
    return bool(re.match(r"\s*(?:(?://|/\*|#|```).*\n\s*){0,100}\{", text))


def read(document: Document, keys: KeyMaker, tps: Sequence[int], fused: bool) -> list[CountedShape]:
    outer = _parse(document)
    import_the_real_kernels()
    from gemmtune.tuner.shapes.model.modules import linears  # It imports torch and transformers.

    try:
        levels = [outer]
        for name in NESTED:
            if levels[0].has(name):
                levels.insert(0, levels[0].section(name))
        dtypes = [each.get(name, str) for each in levels for name in ("dtype", "torch_dtype") if each.has(name)]
        dtype = cells.dtype(dtypes[0]) if dtypes else ()
        layers = linears(levels, fused, document.warn)
        if keys.op == VllmMoeKey.op:
            return experts.read(layers, outer.values, document.folder, dtype, keys, tps)
        quantization = _quantization(document, outer, keys, any(each.experts for each in layers))
        if not dtype and isinstance(quantization, GptOss):  # Its configs name none, and its dense tensors are bf16.
            dtype = cells.dtype("bf16")
        return gemms.shapes(layers, quantization, dtype, keys, tps, document.warn)
    except InputError as error:
        raise document.error(error) from None
    except RecursionError:
        raise document.error("its nesting is too deep for a config") from None


def _parse(document: Document) -> Settings:
    try:
        return Settings(json.loads(document.text))
    except json.JSONDecodeError as error:
        raise document.error(f"this is not valid JSON: {error.msg} at column {error.colno}", error.lineno) from None
    except (RecursionError, ValueError):
        raise document.error("its nesting or its numbers are too large for a config") from None


def _quantization(document: Document, config: Settings, keys: KeyMaker, has_experts: bool) -> Quantization | None:
    """Weights that have no kernel still give their sizes, once the caller says what to tune in their place."""
    try:
        quantization = quantization_of(config.values, document.folder)
        if quantization:
            _require_kernel(quantization.usual, keys)
    except NoKernelError as error:
        cause = str(error).removesuffix(f"; {WAY_OUT}")
        if "group_size" in keys.given or "group_size" not in field_types(keys.op):
            document.warn(f"{cause}, so only the layers' sizes are read")
            return None
        is_moe_tunable = has_experts and experts.has_fp8(config.values)
        other = "--op vllm-moe tunes its experts as they are, and " if is_moe_tunable else ""
        raise InputError(f"{cause}; {other}--group-size 128 gives its layers as {keys.op} weights") from None
    if quantization and (asked := quantization.unserved_activations):
        document.warn(weight_only_notice(asked))
    return quantization


def _require_kernel(scheme: Scheme, keys: KeyMaker) -> None:
    size = scheme.group_size
    if not scheme.floats and size > 0 and not exact_group(size, size):
        raise NoKernelError(f"there is no kernel for groups of {size}")
    if scheme.floats and keys.given.get("group_size", size) != size:
        raise NoKernelError(f"its {scheme.floats} weights have groups of {size}")
