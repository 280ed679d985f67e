"""The GEMMs that a model's quantised layers run on one rank."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL, TILE_K
from gemmtune.kernels.core.keys.grouped import MAX_EXPERTS, GroupedKey
from gemmtune.kernels.core.keys.moe import MoeKey
from gemmtune.kernels.core.keys.registry import KEY_TYPES
from gemmtune.kernels.core.validation import inside
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.models.quantization.fp4 import GptOss
from gemmtune.kernels.models.quantization.gptq import Gptq
from gemmtune.kernels.models.quantization.scheme import FP4_SCHEMES, Quantization, Scheme, exact_group
from gemmtune.tuner.shapes.counted import CountedShape, KeyMaker, Stated
from gemmtune.tuner.shapes.model.linear import Linear
from gemmtune.tuner.shapes.model.sharding import shard

_UNQUANTISED = Scheme(4, PER_CHANNEL, False)  # Stands for what the caller's fields, or the key's defaults, say.


@dataclass(frozen=True)
class Gemm:
    name: str
    parts: tuple[Linear, ...]  # The layers that run as one.
    scheme: Scheme


class _LeftOutError(InputError):
    """The engine does not call our kernels for this GEMM, or nothing says with which shape."""


def shapes(
    linears: Iterable[Linear],
    quantization: Quantization | None,
    dtype: Stated,
    keys: KeyMaker,
    tps: Sequence[int],
    warn: Callable[[str], None],
) -> list[CountedShape]:
    gemms = Counter(_gemms(linears, quantization))
    if quantization and not gemms:
        raise InputError("quantization_config leaves no layer of the language model quantised")
    wanted = {
        gemm: count
        for gemm, count in gemms.items()
        if keys.op not in (GroupedKey.op, MoeKey.op) or gemm.parts[0].experts
    }
    found, left_out = [], defaultdict[str, list[str]](list)
    for tp, (gemm, count) in ((tp, each) for tp in tps for each in wanted.items()):
        try:
            with inside(f"{gemm.name} at tp {tp}: "):
                found.append(
                    _shape(_padded(gemm, tp) if isinstance(quantization, GptOss) else gemm, count, tp, dtype, keys)
                )
        except _LeftOutError as error:
            place, _, cause = str(error).partition(": ")
            left_out[cause].append(place)
    for cause, places in left_out.items():
        if not found:
            raise InputError(f"{_some(places)}: {cause}")
        warn(f"left out {_some(places)}: {cause}")
    if unsettled := [gemm.name for gemm in wanted if gemm.parts[0].may_fuse]:
        warn(f"nothing says whether a server fuses {_some(unsettled)}; they are listed apart, as with --unfused")
    return found


def _gemms(linears: Iterable[Linear], quantization: Quantization | None) -> Iterator[Gemm]:
    families: dict[tuple[str, str], list[tuple[Linear, Scheme | None]]] = defaultdict(list)
    for linear in linears:
        families[linear.block, linear.fused_as or linear.name].append((linear, _scheme(linear, quantization)))
    for (_, name), parts in families.items():
        schemes = {scheme for _, scheme in parts}
        if len(schemes) > 1:  # Layers that are quantised differently cannot share a GEMM.
            yield from (Gemm(linear.name, (linear,), scheme) for linear, scheme in parts if scheme)
        elif scheme := schemes.pop():
            yield Gemm(name, tuple(linear for linear, _ in parts), scheme)


def _scheme(linear: Linear, quantization: Quantization | None) -> Scheme | None:
    if quantization is None:
        return None if linear.is_head else _UNQUANTISED
    if isinstance(quantization, Gptq) and not (linear.block or linear.is_head):  # Its writers go block by block.
        return None
    experts = map(str, range(min(linear.experts or 1, MAX_EXPERTS)))  # The key refuses more.
    schemes = {quantization.scheme_of([name.replace("*", each) for name in linear.aliases]) for each in experts}
    if len(schemes) > 1:
        raise InputError(f"the experts {linear.aliases[0]} are not all quantised alike; list them in a table")
    return schemes.pop()


def _shape(gemm: Gemm, count: int, tp: int, dtype: Stated, keys: KeyMaker) -> CountedShape:
    first, scheme, op = gemm.parts[0], _asked_for(gemm.scheme, keys), keys.op
    if op == Int4Key.op or op in FP4_SCHEMES:  # The default, where the config knows better, or a format of experts too.
        op = MoeKey.op if first.experts else scheme.format
    if tp > 1 and first.split is None:
        raise _LeftOutError("neither the name nor the model's plan says how it is sharded; list the shard in a table")
    # A block's experts run as one, and their second GEMM is split along K.
    if tp > 1 and scheme.act_order and 0 < scheme.group_size < first.k and (first.split == "k" or first.experts):
        raise _LeftOutError("act-order scatters each group over K, so a shard of K runs on the server's own kernel")
    shards = [shard(part, tp) for part in gemm.parts]
    n, k = sum(n for n, _ in shards), shards[0][1]
    stated: Stated = *dtype, ("experts", first.experts), *(first.role if op == MoeKey.op else ())
    if scheme.activations and op in (scheme.format, MoeKey.op):
        stated = *stated, ("activations", scheme.activations)
    top_k = 0 if op == MoeKey.op else first.top_k  # Its M is the tokens already.
    if scheme.floats:
        if first.k % scheme.group_size:
            raise _LeftOutError(f"{scheme.floats}'s groups of {scheme.group_size} do not divide K")
        if k % scheme.group_size:
            raise InputError(f"a shard's K={k} cuts a group of {scheme.group_size}; use a smaller tp")
        key = keys.make(n, k, (*stated, ("weights", scheme.floats)), op)
        return CountedShape(key, count=count, layers=(gemm.name,), tp=(tp,), top_k=top_k)
    if scheme is not _UNQUANTISED:
        stated = *stated, ("group_size", _stored_group(scheme, first.k, k)), ("zero_points", scheme.zero_points)
        stated = *stated, ("bits", scheme.bits)
    # Every group size divides this K, so the key shows what the config, the caller and the defaults come to.
    group = keys.make(n, 2 * TILE_K, stated, op).fields.get("group_size", PER_CHANNEL)
    fitted: Stated = (("group_size", _fitted(int(group), first.k, k)),) if op in KEY_TYPES else ()
    key = keys.make(n, k, stated, op, fitted)
    return CountedShape(key, count=count, layers=(gemm.name,), tp=(tp,), top_k=top_k)


def _asked_for(scheme: Scheme, keys: KeyMaker) -> Scheme:
    """The caller's weight format outranks the config's. FP4 and integers share no settings."""
    asked = str(keys.given.get("weights") or keys.op)
    if asked == scheme.format or (asked == keys.op and asked in (Int4Key.op, GroupedKey.op, MoeKey.op)):
        return scheme
    return FP4_SCHEMES.get(asked, _UNQUANTISED if scheme.floats else scheme)


def _padded(gemm: Gemm, tp: int) -> Gemm:
    """vLLM shards gpt-oss's experts in whole groups, and gives the last rank zeros."""
    unit = gemm.scheme.group_size * tp
    parts = (
        replace(each, n=each.n + -each.n % unit) if each.split == "n" else replace(each, k=each.k + -each.k % unit)
        for each in gemm.parts
    )
    return replace(gemm, parts=tuple(parts))


def _stored_group(scheme: Scheme, k: int, shard_k: int) -> int:
    size = scheme.group_size
    is_one_group = size == PER_CHANNEL or size >= k or size % shard_k == 0
    return PER_CHANNEL if is_one_group else exact_group(size, size) or size


def _fitted(group: int, k: int, shard_k: int) -> int:
    if group == PER_CHANNEL:
        return group
    if exact_group(group, k) is None:
        raise _LeftOutError("no group size divides K; --group-size -1 lists it with one scale a row")
    if (fitted := exact_group(group, shard_k)) is None:
        raise InputError(f"a shard's K={shard_k} breaks every group size; use a smaller tp, or --group-size -1")
    return fitted


def _some(names: Sequence[str], limit: int = 6) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:limit]) + (f" and {len(distinct) - limit} more" if len(distinct) > limit else "")
