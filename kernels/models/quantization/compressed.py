"""compressed-tensors, which llm-compressor writes."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL
from gemmtune.kernels.models.quantization.scheme import (
    FP4_SCHEMES,
    WAY_OUT,
    GroupSize,
    Layout,
    NoKernelError,
    Quantization,
    Scheme,
    check_bits,
    matches,
    refuse_rotation,
    require,
)

CLASS = "Linear"
# Each layer's own settings and tensors say which of these it is in.
FORMATS = ("pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized", "mixed-precision")
UNPACKED_FORMATS = ("int-quantized", "naive-quantized")  # A byte for each code, as the library writes W4A8.


class Weights(msgspec.Struct):
    num_bits: int
    type: str = "int"
    strategy: str = "group"
    group_size: GroupSize | None = None
    symmetric: bool = True
    actorder: bool | str = False

    def fp4_scheme(self, name: str) -> Scheme:
        """The library, too, tells the two formats apart by their groups."""
        for scheme in FP4_SCHEMES.values():
            if (self.type, self.num_bits, self.group_size) == ("float", 4, scheme.group_size):
                require(f"{name}.weights.symmetric", self.symmetric, True)
                require(f"{name}.weights.actorder", self.actorder, False, "weight", "static")
                return scheme
        kind = f"{self.num_bits}-bit {self.type} weights" + f" in groups of {self.group_size}" * (self.num_bits == 4)
        raise NoKernelError(f"{name}.weights.type is {self.type!r}, and there is no kernel for {kind}; {WAY_OUT}")


class Activations(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    strategy: str = "tensor"
    dynamic: bool | str = False

    @property
    def name(self) -> str:
        if (self.type, self.num_bits) == ("float", 8):
            return f"FP8 per-{self.strategy}"
        return f"FP{self.num_bits}" if self.type == "float" else f"{self.type}{self.num_bits}"


class Group(msgspec.Struct):
    targets: tuple[str, ...] = ()  # Each a class, a layer's full name, or a pattern after "re:".
    weights: Weights | None = None
    input_activations: Activations | None = None
    output_activations: Any = None

    @property
    def served_activations(self) -> str | None:
        is_nvfp4 = self.weights is not None and (self.weights.type, self.weights.group_size) == ("float", 16)
        return "fp8" if self.input_activations == Activations(8, "float", "token", True) and not is_nvfp4 else None

    def scheme(self, name: str) -> Scheme | None:
        if (weights := self.weights) is None:
            return None
        if weights.type != "int":
            return replace(weights.fp4_scheme(name), activations=self.served_activations)
        check_bits(f"{name}.weights.num_bits", weights.num_bits, not weights.symmetric)
        require(f"{name}.weights.strategy", weights.strategy, "group", "channel")
        if self.input_activations and weights.num_bits != 4:
            raise NoKernelError(f"{name} quantises activations (input_activations), which is not supported; {WAY_OUT}")
        if not (size := weights.group_size if weights.strategy == "group" else PER_CHANNEL):
            raise InputError(f"{name}.weights.group_size is missing; it must be a whole number")
        act_order = weights.actorder in (True, "group", "dynamic")
        return Scheme(weights.num_bits, size, not weights.symmetric, act_order, activations=self.served_activations)


class CompressedTensors(Quantization, kw_only=True):
    config_groups: dict[str, Group]
    ignore: frozenset[str] = frozenset()
    format: str | None = None
    transform_config: Any = None

    @property
    def usual(self) -> Scheme:
        if (scheme := self._targets.get(CLASS) or next(filter(None, self._schemes), None)) is None:
            raise InputError("config_groups quantises no weights; use the unquantised model")
        return scheme

    @property
    def unserved_activations(self) -> str | None:
        asked = (group.input_activations for group in self.config_groups.values() if not group.served_activations)
        return " and ".join(sorted({each.name for each in asked if each})) or None

    def scheme_of(self, names: Sequence[str]) -> Scheme | None:
        """In the library's order: exact names, then patterns alphabetically, then the class."""
        ignored, targeted = self._patterns
        if not self.ignore.isdisjoint([*names, CLASS]) or any(matches(each[3:], names) for each in ignored):
            return None
        found = [*names, *(each for each in targeted if matches(each[3:], names)), CLASS]
        return next((self._targets[each] for each in found if each in self._targets), None)

    def layout(self) -> Layout:
        require("format", self.format, *FORMATS, *UNPACKED_FORMATS)
        refuse_rotation("transform_config", self.transform_config)
        for name, group in self.config_groups.items():
            if group.output_activations or (group.input_activations and not group.weights):
                raise NoKernelError(f"{name} quantises activations, which is not supported; {WAY_OUT}")
        return "compressed-tensors"

    @functools.cached_property
    def _schemes(self) -> list[Scheme | None]:
        return [group.scheme(name) for name, group in self.config_groups.items()]

    @functools.cached_property
    def _targets(self) -> dict[str, Scheme | None]:
        groups = zip(self.config_groups.values(), self._schemes, strict=True)
        return {target: scheme for group, scheme in groups for target in group.targets}

    @functools.cached_property
    def _patterns(self) -> list[list[str]]:
        return [sorted(each for each in texts if each.startswith("re:")) for texts in (self.ignore, self._targets)]
