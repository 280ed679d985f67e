"""Describes a weight format to decoder.h, from what the format declares."""

import functools
import math

import torch

from gemmtune.kernels.core.keys.dense import TILE_K, TILE_N, DenseKey
from gemmtune.kernels.formats.packed.layout import code_offsets

Macros = dict[str, str | int | float]

_AXES_ABOVE_A_WORD = (0, 4, 5, 1, 2, 8, 6)  # of formats/packed/layout.py, in the order that decoder.h reads
_FAR_K = 8


def macros(key: DenseKey, has_bf16_dot: bool) -> Macros | None:
    """None for a format that the kernel cannot read."""
    if (found := _of_format(type(key))) is None or (key.zero_points and "ZERO_CODE" not in found):
        return None
    has_pairs = key.bits == 4 and found["NEXT_K_STRIDE"] == 4  # A word's two halves then hold neighbours along K.
    return found | {"ZERO_POINTS": int(key.zero_points), "BF16_DOT": int(has_bf16_dot and has_pairs)}


@functools.cache
def _of_format(key_type: type[DenseKey]) -> Macros | None:
    key = key_type(TILE_N, TILE_K, group_size=key_type.format.group_sizes[0])
    with torch.device("cpu"):
        parts = _layout(key), _codes(key), _scales(key)
    return None if None in parts else {name: value for part in parts if part for name, value in part.items()}


def _layout(key: DenseKey) -> Macros | None:
    """The strides of the last three axes, in codes."""
    if key.format.code_order[:-3] != _AXES_ABOVE_A_WORD:
        return None
    offsets = code_offsets(key).tolist()
    strides = {"FAR_K_STRIDE": offsets[0][_FAR_K], "NEXT_K_STRIDE": offsets[0][1], "NEXT_N_STRIDE": offsets[1][0]}
    return {"BITS": key.bits, **strides}


def _codes(key: DenseKey) -> Macros | None:
    """A code stands for its one of CODE_VALUES, times VALUE_UNIT. Where they count up, ZERO_CODE stands for zero.

    Those values fit in a byte, so bf16 holds them, and float32 holds their products with 16-bit activations.
    """
    values = key.format.decode(torch.arange(key.largest_code + 1).byte())
    unit = float(values.abs()[values != 0].min())
    integers = (values / unit).to(torch.int8)
    counts_up = bool((integers.diff() == 1).all())
    if not torch.equal(integers * unit, values) or (key.bits != 4 and not counts_up):
        return None
    table: Macros = {"CODE_VALUES": ",".join(map(str, integers.tolist())), "VALUE_UNIT": f"{unit.hex()}f"}
    return table | ({"ZERO_CODE": -int(integers[0])} if counts_up else {})


def _scales(key: DenseKey) -> Macros | None:
    """Scales have the activations' type, or else are unsigned floats of one byte, with no subnormals.

    Such a byte has SCALE_MANTISSA bits of mantissa, its 0 is 2^SCALE_EXPONENT, and a pair of columns has SCALE_WORDS.
    """
    scale_type = key.format.scale_type
    if scale_type.decode is None:
        return None if scale_type.torch_name else {}
    stored = torch.arange(256)
    factors = scale_type.decode(stored.byte())
    steps, exponent = int((factors < 2 * factors[0]).sum()), math.frexp(factors[0])[1] - 1
    floats = (1 + (stored % steps).double() / steps) * (stored // steps + exponent).double().exp2()
    if not torch.equal(factors, floats) or len(key.format.group_sizes) > 1 or key.tile_groups < 2:
        return None
    return {"SCALE_MANTISSA": steps.bit_length() - 1, "SCALE_EXPONENT": exponent, "SCALE_WORDS": key.tile_groups // 2}
