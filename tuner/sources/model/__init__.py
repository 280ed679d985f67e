"""Hugging Face configs: the GEMMs that a model's language layers run on one rank."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from gemmtune.kernels.errors import InputError
from gemmtune.kernels.packed.key import PER_CHANNEL
from gemmtune.tuner.sources import cells
from gemmtune.tuner.sources.demand import Demand, KeyMaker, Stated
from gemmtune.tuner.sources.document import Document
from gemmtune.tuner.sources.model.architectures import Linear, blocks
from gemmtune.tuner.sources.model.quantization import HEAD, Rule, Scheme, rule_for
from gemmtune.tuner.sources.model.settings import Settings
from gemmtune.tuner.sources.model.sharding import shard

# Where the blocks sit in a text model, and in a multimodal one as different releases save it.
_TEXT_ROOTS = ("model",)
_NESTED_ROOTS = ("model", "language_model.model", "model.language_model", "thinker.model")
_QUANTIZATION = ("quantization_config", "compression_config")  # Early compressed-tensors wrote the second.

_Gemm = tuple[str, tuple[Linear, ...], Scheme]  # A name, and the layers that run as one under it.


def recognises(text: str) -> bool:
    """Also under a comment or a Markdown fence, so that the refusal is about JSON and not about a table's header."""
    return bool(re.match(r"\s*(?:(?://|/\*|#|```).*\n\s*){0,100}\{", text))


def read(document: Document, keys: KeyMaker, tps: Sequence[int], fused: bool) -> list[Demand]:
    try:
        outer = Settings(json.loads(document.text))
    except json.JSONDecodeError as error:
        raise document.error(f"this is not valid JSON: {error.msg} at column {error.colno}", error.lineno) from None
    except (RecursionError, ValueError):
        raise document.error("its nesting or its numbers are too large for a config") from None
    try:
        levels = [outer]
        for name in ("thinker_config", "text_config"):
            if levels[0].has(name):
                levels.insert(0, levels[0].section(name))
        gemms = Counter(_gemms(levels, fused))
        if not gemms:
            raise InputError("quantization_config leaves no layer of the language model in int4")
        dtypes = [each.get(name, str) for each in levels for name in ("dtype", "torch_dtype") if each.has(name)]
        dtype = cells.dtype(dtypes[0]) if dtypes else ()
        demands = [_demand(gemm, count, tp, dtype, keys) for tp in tps for gemm, count in gemms.items()]
    except InputError as error:
        raise document.error(error) from None
    if len(levels) > 1:
        document.warn("only the language model is read, not its vision or audio encoders")
    return demands


def _gemms(levels: Sequence[Settings], fused: bool) -> Iterator[_Gemm]:
    """`levels` runs from the language model's config out to the file's."""
    config, roots = levels[0], _NESTED_ROOTS if len(levels) > 1 else _TEXT_ROOTS
    sections = (each.section(name) for each in levels for name in _QUANTIZATION if each.has(name))
    rule = rule_for(next(sections, Settings({})))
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


def _demand(gemm: _Gemm, count: int, tp: int, dtype: Stated, keys: KeyMaker) -> Demand:
    name, parts, scheme = gemm
    first = parts[0]
    try:
        shapes = [shard(part, tp) for part in parts]
        n, k, stated = sum(n for n, _ in shapes), shapes[0][1], (*dtype, *scheme.fields)
        group = int(keys.make(n, first.k, stated).fields.get("group_size", PER_CHANNEL))
        if k != first.k and group != PER_CHANNEL:
            if scheme.act_order:
                raise InputError("act-order scatters each group over K, so splitting K breaks the groups; use tp 1")
            if k % group:
                raise InputError(f"a shard's K={k} breaks a group of {group}; use another tp or a smaller group size")
        key = keys.make(n, k, stated)
    except InputError as error:
        raise InputError(f"{name} at tp {tp}: {error}") from None
    return Demand(key, count=count, layers=(name,), tp=(tp,), experts=first.experts, top_k=first.top_k)
