"""Hugging Face configs: the GEMMs that a model's language layers run on one rank."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.keys.vllm_moe import VllmMoeKey
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.formats.int8.format import Int8Key
from gemmtune.kernels.models.quantization.config import NESTED, quantization_of
from gemmtune.kernels.models.quantization.scheme import HEAD, Scheme, exact_group
from gemmtune.tuner.shapes import cells
from gemmtune.tuner.shapes.counted import CountedShape, KeyMaker, Stated
from gemmtune.tuner.shapes.document import Document
from gemmtune.tuner.shapes.model import experts
from gemmtune.tuner.shapes.model.architectures import Linear, blocks
from gemmtune.tuner.shapes.model.settings import Settings
from gemmtune.tuner.shapes.model.sharding import shard

# Where the blocks sit in a text model, and in a multimodal one as different releases save it.
_TEXT_ROOTS = ("model",)
_NESTED_ROOTS = ("model", "language_model.model", "model.language_model", "thinker.model")
_UNQUANTISED = Scheme(4, PER_CHANNEL, False)  # Stands for what the caller's fields, or the key's defaults, say.

Rule = Callable[[Sequence[str]], Scheme | None]
_Gemm = tuple[str, tuple[Linear, ...], Scheme]  # A name, and the layers that run as one under it.


def recognises(text: str) -> bool:
    """Also under a comment or a Markdown fence, so that the refusal is about JSON and not about a table's header."""
    return bool(re.match(r"\s*(?:(?://|/\*|#|```).*\n\s*){0,100}\{", text))


def read(document: Document, keys: KeyMaker, tps: Sequence[int], fused: bool) -> list[CountedShape]:
    try:
        outer = Settings(json.loads(document.text))
    except json.JSONDecodeError as error:
        raise document.error(f"this is not valid JSON: {error.msg} at column {error.colno}", error.lineno) from None
    except (RecursionError, ValueError):
        raise document.error("its nesting or its numbers are too large for a config") from None
    try:
        levels = [outer]
        for name in NESTED:
            if levels[0].has(name):
                levels.insert(0, levels[0].section(name))
        dtypes = [each.get(name, str) for each in levels for name in ("dtype", "torch_dtype") if each.has(name)]
        dtype = cells.dtype(dtypes[0]) if dtypes else ()
        if keys.op == VllmMoeKey.op:
            return experts.read(levels, document.folder, dtype, keys, tps)
        quantization = quantization_of(outer.values, document.folder)
        gemms = Counter(_gemms(levels, quantization.scheme_of if quantization else _all_but_the_head, fused))
        if not gemms:
            raise InputError("quantization_config leaves no layer of the language model quantised")
        wanted = {gemm: count for gemm, count in gemms.items() if keys.op != GroupedKey.op or gemm[1][0].experts}
        shapes = [_shape(gemm, count, tp, dtype, keys) for tp in tps for gemm, count in wanted.items()]
    except InputError as error:
        raise document.error(error) from None
    if len(levels) > 1:
        document.warn("only the language model is read, not its vision or audio encoders")
    return shapes


def _all_but_the_head(names: Sequence[str]) -> Scheme | None:
    return None if HEAD in names else _UNQUANTISED


def _gemms(levels: Sequence[Settings], rule: Rule, fused: bool) -> Iterator[_Gemm]:
    """`levels` runs from the language model's config out to the file's."""
    config, roots = levels[0], _NESTED_ROOTS if len(levels) > 1 else _TEXT_ROOTS
    for index, block in enumerate(blocks(config)):
        families: dict[str, list[tuple[Linear, Scheme | None]]] = {}
        for linear in block:
            scheme = _scheme(linear, [f"{root}.layers.{index}." for root in roots], rule)
            families.setdefault((fused and linear.fused_as) or linear.name, []).append((linear, scheme))
        for name, parts in families.items():
            schemes = {scheme for _, scheme in parts}
            if len(schemes) > 1:  # Layers that are quantised differently cannot share a GEMM.
                yield from ((linear.name, (linear,), scheme) for linear, scheme in parts if scheme)
            elif scheme := schemes.pop():
                yield name, tuple(linear for linear, _ in parts), scheme
    # Gemma's configs leave out that its head is the embedding.
    tied = config.get("tie_word_embeddings", bool, config.get("model_type", str).startswith("gemma"))
    if not tied and (scheme := rule([HEAD, f"language_model.{HEAD}", f"thinker.{HEAD}"])):
        yield HEAD, (Linear(HEAD, config.size("vocab_size"), config.size("hidden_size"), "n"),), scheme


def _scheme(linear: Linear, prefixes: Sequence[str], rule: Rule) -> Scheme | None:
    names = (linear.name.replace("*", str(expert)) for expert in range(linear.experts or 1))
    schemes = {rule([prefix + name for prefix in prefixes]) for name in names}
    if len(schemes) > 1:
        raise InputError(f"the experts {prefixes[0]}{linear.name} are not all quantised alike; list them in a table")
    return schemes.pop()


def _shape(gemm: _Gemm, count: int, tp: int, dtype: Stated, keys: KeyMaker) -> CountedShape:
    name, parts, scheme = gemm
    first, op = parts[0], keys.op
    if op == Int4Key.op:  # The config knows better.
        op = Int8Key.op if scheme.bits == 8 else GroupedKey.op if first.experts else op
    stated: Stated = *dtype, ("experts", first.experts)
    try:
        shapes = [shard(part, tp) for part in parts]
        n, k = sum(n for n, _ in shapes), shapes[0][1]
        if scheme is not _UNQUANTISED:
            stated = *stated, ("group_size", _group_size(scheme, first.k, k)), ("zero_points", scheme.zero_points)
        group = int(keys.make(n, first.k, stated, op).fields.get("group_size", PER_CHANNEL))
        # With one scale a row, a whole K of 32, 64 or 128 would count as a group.
        if k % group and ("group_size", PER_CHANNEL) not in stated:
            raise InputError(f"a shard's K={k} breaks a group of {group}; use another tp or a smaller group size")
        key = keys.make(n, k, stated, op)
    except InputError as error:
        raise InputError(f"{name} at tp {tp}: {error}") from None
    return CountedShape(key, count=count, layers=(name,), tp=(tp,), top_k=first.top_k)


def _group_size(scheme: Scheme, k: int, shard_k: int) -> int:
    """As the layers serve it. A size that none of the kernels' groups fits is left for the key to refuse."""
    if scheme.group_size == PER_CHANNEL or scheme.group_size >= k:
        return PER_CHANNEL
    if scheme.act_order and shard_k != k:
        raise InputError("act-order scatters each group over K, so splitting K breaks the groups; use tp 1")
    if scheme.group_size % shard_k == 0:
        return PER_CHANNEL
    return exact_group(scheme.group_size, shard_k) or exact_group(scheme.group_size, k) or scheme.group_size
