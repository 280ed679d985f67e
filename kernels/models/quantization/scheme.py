"""What every method's `quantization_config` answers."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL, largest_group_in
from gemmtune.kernels.formats.fp4.format import Mxfp4Key, Nvfp4Key

HEAD = "lm_head"
WAY_OUT = "use a 4-bit or symmetric 8-bit checkpoint, or the unquantised model"

GroupSize = Annotated[int, msgspec.Meta(ge=PER_CHANNEL)]
Layout = Literal["gptq", "gptq_v2", "awq", "compressed-tensors", "gpt-oss", "modelopt"]  # of a layer's tensors


class NoKernelError(InputError):
    """The settings are sound, but no kernel computes with such weights. The message ends in WAY_OUT."""


@dataclass(frozen=True)
class Scheme:
    """One layer's weights, of a kind for which there is a kernel."""

    bits: int
    group_size: int
    zero_points: bool
    act_order: bool = False  # A group's inputs are scattered over K.
    floats: str = ""  # The name of an FP4 format, in place of integers.
    activations: str | None = None  # "fp8", where it asks for them as our kernels round them.

    @property
    def format(self) -> str:
        return self.floats or f"int{self.bits}"


FP4_SCHEMES = {key.op: Scheme(4, key.group_size, False, floats=key.op) for key in (Mxfp4Key, Nvfp4Key)}


def exact_group(size: int, k: int) -> int | None:
    """The largest of the kernels' groups that lies within groups of `size`, in rows or shards of `k` inputs.

    Repeating each scale for such groups is exact. None if there is no such group.
    """
    largest = largest_group_in(math.gcd(size, k))
    return None if largest == PER_CHANNEL else largest


class Quantization(msgspec.Struct, kw_only=True, dict=True):
    """A subclass's fields are the settings of one `quant_method`. It refuses those without a kernel as it is made."""

    @property
    def usual(self) -> Scheme:
        """For a layer that is stored quantised, under a name that the settings do not know."""
        raise NotImplementedError

    @property
    def unserved_activations(self) -> str | None:
        """A type that the checkpoint asks for, and that 16 bits take the place of."""
        return None

    def scheme_of(self, names: Sequence[str]) -> Scheme | None:
        """From the names that one layer may have in the checkpoint; None if it is not quantised."""
        raise NotImplementedError

    def layout(self) -> Layout:
        """Refuses a checkpoint whose shapes are known but whose tensors would decode or compute wrongly."""
        raise NotImplementedError


def weight_only_notice(activations: str) -> str:
    return f"the checkpoint asks for {activations} activations, but gemmtune runs it weight-only, on 16-bit ones"


def check_bits(setting: str, bits: int, zero_points: bool) -> None:
    if bits not in (4, 8) or (bits == 8 and zero_points):
        kind = f"{bits}-bit weights{' with zero points' * (bits == 8)}"
        raise NoKernelError(f"{setting} is {bits}, and there is no kernel for {kind}; {WAY_OUT}")


def require(setting: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise InputError(f"{setting} is {value!r}; use a checkpoint where it is {' or '.join(map(repr, supported))}")


def refuse_rotation(setting: str, value: object) -> None:
    """No tensor shows a rotation, so ignoring it would compute garbage."""
    if value:
        raise InputError(f"{setting} rotates the activations, which is not supported; use a checkpoint without it")


def matches(pattern: str, names: Iterable[str]) -> bool:
    try:
        return any(map(re.compile(pattern).match, names))
    except re.error as error:
        raise InputError(f"quantization_config has the pattern {pattern!r}, which is not valid: {error}") from None
