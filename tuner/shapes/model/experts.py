"""A config's routed experts, as vLLM's MoE kernel runs them on one rank."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL
from gemmtune.kernels.core.validation import inside
from gemmtune.kernels.models.quantization.config import quantization_of, section_of
from gemmtune.tuner.shapes.counted import CountedShape, KeyMaker, Stated
from gemmtune.tuner.shapes.model.linear import Linear
from gemmtune.tuner.shapes.model.settings import Settings
from gemmtune.tuner.shapes.model.sharding import shard

FP8_BLOCK, SMALLEST_GROUP = 128, 32
_WAY_OUT = "vllm-moe tunes 16-bit, fp8 and grouped int4 experts"


def read(
    layers: Sequence[Linear],
    config: Mapping[str, Any],
    folder: Path | None,
    dtype: Stated,
    keys: KeyMaker,
    tps: Sequence[int],
) -> list[CountedShape]:
    downs = Counter(each for each in layers if each.experts and each.split == "k")
    if not downs:
        raise InputError("this model has no routed experts")
    weights, group_size = _weights(config, folder)
    shapes = []
    for tp, (down, count) in ((tp, each) for tp in tps for each in downs.items()):
        with inside(f"the experts at tp {tp}: "):
            hidden, width = shard(down, tp)
            group = group_size
            while weights == "int4" and group > SMALLEST_GROUP and (width % group or hidden % group):
                group //= 2  # As vLLM does, by repeating the scales.
            stated = ("experts", down.experts), ("top_k", down.top_k), ("weights", weights), ("group_size", group)
            key = keys.make(width, hidden, (*dtype, *stated))
        shapes.append(CountedShape(key, count=count, layers=(down.name.partition(".*")[0],), tp=(tp,)))
    return shapes


def has_fp8(config: Mapping[str, Any]) -> bool:
    try:
        return _weights(config, None)[0] == "fp8"
    except InputError:
        return False


def _weights(config: Mapping[str, Any], folder: Path | None) -> tuple[str, int]:
    """The key's `weights` and `group_size`."""
    section = Settings(section_of(config), "quantization_config.")
    if section.values.get("quant_method") in ("fp8", "fbgemm_fp8"):
        return "fp8", _block(section, "weight_block_size")
    groups = section.section("config_groups")
    for weights in (groups.section(name).section("weights") for name in groups.values):
        if (weights.get("type", str, "int"), weights.get("num_bits", int, 8)) == ("float", 8):
            return "fp8", _block(weights, "block_structure")
    if (quantization := quantization_of(config, folder)) is None:
        return "", PER_CHANNEL
    if (scheme := quantization.usual).floats:
        raise InputError(f"its weights are {scheme.floats}; {_WAY_OUT}")
    if scheme.bits != 4 or scheme.group_size == PER_CHANNEL:
        raise InputError(f"its weights have {scheme.bits} bits and group size {scheme.group_size}; {_WAY_OUT}")
    return "int4", scheme.group_size


def _block(section: Settings, name: str) -> int:
    if (sides := section.items(name, int)) not in ([], [FP8_BLOCK, FP8_BLOCK]):
        raise section.error(name, f"[{FP8_BLOCK}, {FP8_BLOCK}], or left out")
    return FP8_BLOCK if sides else PER_CHANNEL
