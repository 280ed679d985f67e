"""Which layers a checkpoint holds quantised, and how."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL, largest_group_in
from gemmtune.tuner.shapes.counted import Stated
from gemmtune.tuner.shapes.model.settings import Settings

HEAD = "lm_head"
_WAY_OUT = "use a 4-bit or 8-bit checkpoint, or a copy of the config without quantization_config"


@dataclass(frozen=True)
class Scheme:
    fields: Stated = ()
    bits: int = 4
    act_order: bool = False  # A group's inputs are scattered over K.


# From the names that a layer may have in the checkpoint to its scheme; None if it is not quantised.
Rule = Callable[[Sequence[str]], Scheme | None]


def rule_for(settings: Settings) -> Rule:
    if not settings.values:
        return lambda names: None if HEAD in names else Scheme()
    method = settings.get("quant_method", str).lower()
    if method not in _METHODS:
        raise InputError(f"there is no kernel for quant_method {method!r}; {_WAY_OUT}")
    return _METHODS[method](settings)


def _scheme(bits: int, group_size: int, zero_points: bool, act_order: bool = False) -> Scheme:
    if bits not in (4, 8) or (bits == 8 and zero_points):
        raise InputError(f"there is no kernel for {bits}-bit weights{' with zero points' * (bits == 8)}; {_WAY_OUT}")
    if group_size > 0 and largest_group_in(group_size) != PER_CHANNEL:  # A larger group is packed as several.
        group_size = largest_group_in(group_size)
    return Scheme((("group_size", group_size), ("zero_points", zero_points)), bits, act_order)


def _gptq(settings: Settings) -> Rule:
    def scheme(of: Settings) -> Scheme:
        act_order = of.get("desc_act", bool, False) and not of.get("static_groups", bool, False)
        return _scheme(of.get("bits", int), of.get("group_size", int), not of.get("sym", bool, True), act_order)

    usual, head, dynamic = scheme(settings), settings.get("lm_head", bool, False), settings.section("dynamic")
    only = tuple(f".{name}" for group in settings.items("modules_in_block_to_quantize", list) for name in group)
    skipped = [_pattern(text[2:]) for text in dynamic.values if text.startswith("-:")]
    changed = [
        (_pattern(text.removeprefix("+:")), Settings({**settings.values, **dynamic.section(text).values}, dynamic.path))
        for text in dynamic.values
        if not text.startswith("-:")
    ]

    def rule(names: Sequence[str]) -> Scheme | None:
        listed = head if HEAD in names else not only or names[0].endswith(only)
        if not listed or any(pattern.match(name) for pattern in skipped for name in names):
            return None
        return next((scheme(own) for pattern, own in changed if any(map(pattern.match, names))), usual)

    return rule


def _awq(settings: Settings) -> Rule:
    bits, group_size = settings.spelling("bits", "w_bit"), settings.spelling("group_size", "q_group_size")
    scheme = _scheme(settings.get(bits, int), settings.get(group_size, int), settings.get("zero_point", bool, True))
    skipped = [HEAD, *settings.items("modules_to_not_convert", str)]
    return lambda names: None if any(part in name for part in skipped for name in names) else scheme


def _compressed_tensors(settings: Settings) -> Rule:
    section, ignored = settings.section("config_groups"), _matcher(settings.items("ignore", str))
    groups = [group for name in section.values if (group := section.section(name)).has("weights")]
    groups.sort(key=lambda group: "Linear" in group.items("targets", str))  # A layer's name outranks its class.
    schemes = [(_matcher(group.items("targets", str)), _group_scheme(group)) for group in groups]
    return lambda names: None if ignored(names) else next((found for hits, found in schemes if hits(names)), None)


def _group_scheme(group: Settings) -> Scheme:
    weights = group.section("weights")
    bits, kind = weights.get("num_bits", int), weights.get("type", str, "int")
    if kind != "int":
        raise InputError(f"there is no kernel for {bits}-bit {kind} weights; {_WAY_OUT}")
    strategy = weights.get("strategy", str, "group")
    size = weights.get("group_size", int) if strategy == "group" else PER_CHANNEL
    act_order = weights.values.get("actorder") in (True, "group", "dynamic")
    scheme = _scheme(bits, size, not weights.get("symmetric", bool, True), act_order)
    if strategy not in ("group", "channel"):
        raise weights.error("strategy", "group or channel")
    if group.has("input_activations"):
        raise InputError(f"there is no kernel for quantised input_activations; {_WAY_OUT}")
    return scheme


def _matcher(targets: Sequence[str]) -> Callable[[Sequence[str]], bool]:
    """A target is a class, a layer's full name, or a pattern after `re:`."""
    exact, patterns = set(targets), [_pattern(text[3:]) for text in targets if text.startswith("re:")]
    return lambda names: (
        "Linear" in exact or not exact.isdisjoint(names) or any(each.match(name) for each in patterns for name in names)
    )


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise InputError(f"quantization_config has the pattern {text!r}, which is not valid: {error}") from None


_METHODS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors}
