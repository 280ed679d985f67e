"""GPTQ, AWQ and AutoRound, which share their settings and their two layouts. GPTQModel writes the first two."""

from collections.abc import Sequence
from typing import Any

import msgspec

from gemmtune.kernels.core.keys.dense import PER_CHANNEL
from gemmtune.kernels.models.quantization.scheme import (
    HEAD,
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

DENSE_BITS = 16


class Override(msgspec.Struct):
    """What some layers do differently."""

    bits: int | None = None
    group_size: GroupSize | None = None
    sym: bool | None = None
    desc_act: bool | None = None


class Meta(msgspec.Struct):
    static_groups: bool = False


class Gptq(Quantization, kw_only=True):
    bits: int
    group_size: GroupSize = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    meta: Meta = msgspec.field(default_factory=Meta)
    lm_head: bool = False
    modules_in_block_to_quantize: tuple[tuple[str, ...], ...] = ()
    modules_to_not_convert: tuple[str, ...] = ()
    dynamic: dict[str, Override] = msgspec.field(default_factory=dict)  # By pattern; "-:" in front skips the layers.
    checkpoint_format: str = ""
    format: str = ""
    is_marlin_format: bool = False
    rotation: Any = None

    @property
    def usual(self) -> Scheme:
        return self._scheme(Override())

    def scheme_of(self, names: Sequence[str]) -> Scheme | None:
        only = tuple(f".{name}" for group in self.modules_in_block_to_quantize for name in group)
        listed = self.lm_head if HEAD in names else not only or names[0].endswith(only)
        if not listed or any(part in name for part in self.modules_to_not_convert for name in names):
            return None
        if any(matches(pattern[2:], names) for pattern in self.dynamic if pattern.startswith("-:")):
            return None
        changes = (own for pattern, own in self.dynamic.items() if matches(pattern.removeprefix("+:"), names))
        return self._scheme(next(changes, Override()))

    def layout(self) -> Layout:
        refuse_rotation("rotation", self.rotation)
        return self._layout()

    def _layout(self) -> Layout:
        label = "marlin" if self.is_marlin_format else (self.checkpoint_format or self.format or "gptq").lower()
        require("checkpoint_format", label, "gptq", "gptq_v2")
        return "gptq" if label == "gptq" else "gptq_v2"

    def _scheme(self, own: Override) -> Scheme:
        bits, zero_points = own.bits or self.bits, not (self.sym if own.sym is None else own.sym)
        check_bits("bits", bits, zero_points)
        reordered = self.desc_act if own.desc_act is None else own.desc_act
        act_order = reordered and not (self.static_groups or self.meta.static_groups)
        return Scheme(bits, own.group_size or self.group_size or PER_CHANNEL, zero_points, act_order)


class Awq(Gptq, kw_only=True):
    zero_point: bool = True
    version: str = ""

    def __post_init__(self) -> None:
        self.sym, self.desc_act = not self.zero_point, False

    def _layout(self) -> Layout:
        require("version", (self.version or self.checkpoint_format or self.format or "gemm").lower(), "gemm")
        require("bits", self.bits, 4)
        return "awq"


_PACKINGS: dict[str, Layout] = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
}


class AutoRound(Gptq, kw_only=True):
    packing_format: str = "auto_round:auto_gptq"
    data_type: str = "int"
    act_bits: int = DENSE_BITS
    extra_config: dict[str, Override] = msgspec.field(default_factory=dict)  # By a layer's name, or by pattern.
    rotation_config: Any = None
    spinquant_config: Any = None

    @property
    def usual(self) -> Scheme:
        if not self.data_type.startswith("int"):
            raise NoKernelError(f"there is no kernel for data_type {self.data_type!r}; {WAY_OUT}")
        if self.act_bits < DENSE_BITS:
            raise NoKernelError(f"act_bits quantises activations, which is not supported; {WAY_OUT}")
        return super().usual

    def scheme_of(self, names: Sequence[str]) -> Scheme | None:
        named = (self.extra_config[name] for name in names if name in self.extra_config)
        patterns = (own for text, own in self.extra_config.items() if "*" in text and matches(f".*(?:{text})", names))
        if (own := next(named, None) or next(patterns, None)) is None:
            return super().scheme_of(names)
        return None if (own.bits or self.bits) >= DENSE_BITS else self._scheme(own)

    def _layout(self) -> Layout:
        refuse_rotation("rotation_config", self.rotation_config)
        refuse_rotation("spinquant_config", self.spinquant_config)
        require("packing_format", self.packing_format, *_PACKINGS)
        return _PACKINGS[self.packing_format]
