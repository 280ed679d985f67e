"""A transformers model's weights that are GEMMs."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from gemmtune.kernels.models.quantization.scheme import HEAD
from gemmtune.kernels.models.slots import Slot, expert_stacks, is_plain, role, routers, slots, top_k
from gemmtune.tuner.shapes.model import serving
from gemmtune.tuner.shapes.model.building import WAY_OUT, build, named_class
from gemmtune.tuner.shapes.model.linear import Linear
from gemmtune.tuner.shapes.model.settings import Settings
from gemmtune.tuner.shapes.model.stored_names import stored_names

_BLOCK = re.compile(r"(.*?\.\d+)\.(.+)")
_ENCODERS = re.compile(r"vision|visual|image|audio|speech")
_NO_GEMM = re.compile(r"bias|pos|emb|norm")
_SMALLEST_GEMM = 128  # A parameter with a shorter side is a gain, a decay or a mixing weight.
# Where a multimodal model's blocks and head sit, as different releases save it.
_NESTED_ROOTS = ("model.", "language_model.model.", "model.language_model.", "thinker.model.")
_HEADS = (HEAD, f"language_model.{HEAD}", f"thinker.{HEAD}")


def linears(levels: Sequence[Settings], fused: bool, warn: Callable[[str], None]) -> list[Linear]:
    """Routers aside. `levels` runs from the language model's config out to the file's."""
    model, level = build(levels)
    if level.has("auto_map") and named_class(level.values) is None:
        warn(f"its own code is never run; it is read as transformers' {type(model).__name__}")
    paths = _language_model(model)
    is_inner = len(levels) > 1 and model.config.get_text_config() is model.config
    is_nested = is_inner or any(name not in paths for name, _ in model.named_modules())
    if is_nested:
        warn("only the language model is read, not its vision or audio encoders")
    head, gates = model.get_output_embeddings(), routers(model)
    paths -= {name for name, each in model.named_modules() if each is head or name in gates}
    found = [each for each in (slots(model) | expert_stacks(model)).values() if each.owner in paths]
    found = [each for each in found if is_plain(model.get_submodule(each.owner))]
    if others := _other_matrices(model, paths, found):
        warn(f"{', '.join(others)} may be GEMMs, but are no linear layers or routed experts; {WAY_OUT} to tune them")
    return [*_blocks(model, found, fused, is_nested), *_head(model, head)]


def _language_model(model: Any) -> set[str]:
    """The modules' names. Quantisers leave the encoders of a model that generates text dense."""
    config, modules = model.config, dict(model.named_modules(remove_duplicate=False))
    if not model.can_generate() or config.is_encoder_decoder:
        return set(modules)
    if (text := config.get_text_config()) is not config:
        root = next((name for name, each in modules.items() if type(getattr(each, "config", None)) is type(text)), "")
        inside = {name for name in modules if not root or f"{name}.".startswith(f"{root}.")}
        return inside if any(map(_ENCODERS.search, modules.keys() - inside)) else set(modules)
    has_encoders = any(map(_ENCODERS.search, config.sub_configs))
    return {name for name in modules if not (has_encoders and _ENCODERS.search(name))}


def _blocks(model: Any, found: Sequence[Slot], fused: bool, is_nested: bool) -> Iterator[Linear]:
    stored, plan = stored_names(model, found), model.config.get_text_config().base_model_tp_plan or {}
    families: dict[str, list[Slot]] = defaultdict(list)
    for slot in found:
        families[slot.owner if slot.is_stack else slot.owner.rpartition(".")[0]].append(slot)
    for path, family in families.items():
        if family[0].is_stack:
            yield from (each for slot in family for each in _experts(model, slot, stored[slot], is_nested))
            continue
        layers = {_parted(slot.name)[1]: _linear(slot, stored[slot][0], slot.name, is_nested) for slot in family}
        styles = {_parted(slot.name)[1]: _style(plan, slot.name) for slot in family}
        yield from serving.served(layers, model.get_submodule(path), styles, fused)


def _experts(model: Any, slot: Slot, stored: Sequence[str], is_nested: bool) -> Iterator[Linear]:
    """Gate and up are one GEMM in every engine, and each expert is sharded as an MLP is."""
    leaf = slot.weight.rpartition(".")[2]
    for name in stored:
        layer = _linear(slot, name, slot.weight, is_nested)
        yield replace(
            layer,
            name=layer.name if len(stored) == 1 else f"{layer.name.rpartition('.')[0]}.{leaf}",
            n=layer.n // len(stored),
            split="k" if leaf == "down_proj" else "n",
            experts=slot.shape[0],
            top_k=top_k(model, slot),
            role=tuple(role(model, slot)._asdict().items()),
        )


def _linear(slot: Slot, stored: str, own: str, is_nested: bool) -> Linear:
    aliases = [stored] if slot.is_stack else [stored, own]  # Quantisers never see a stack under its own name.
    if is_nested and (tail := re.search(r"\blayers\.\d+\..*", stored)):
        aliases += [root + tail[0] for root in _NESTED_ROOTS]
    *_, n, k = slot.shape
    return Linear(_parted(stored)[1], n, k, block=_parted(own)[0], aliases=tuple(dict.fromkeys(aliases)))


def _head(model: Any, head: nn.Module | None) -> Iterator[Linear]:
    """One that is tied to the embedding stays dense."""
    own = [slot for slot in slots(model).values() if model.get_submodule(slot.owner) is head]
    for slot, stored in stored_names(model, own[:1]).items():
        if slot.weight not in model.all_tied_weights_keys:
            n, k = slot.shape
            yield Linear(HEAD, n, k, "n", is_head=True, aliases=(*_HEADS, slot.name, *stored))


def _other_matrices(model: Any, paths: set[str], found: Sequence[Slot]) -> list[str]:
    known, others = {each.weight for each in found}, dict[str, None]()
    for name, weight in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        if name in known or path not in paths or weight.dim() < 2 or _NO_GEMM.search(leaf):
            continue
        is_lookup = isinstance(model.get_submodule(path), nn.Embedding | nn.modules.conv._ConvNd)
        is_large = min(max(weight.shape), weight.numel() // max(*weight.shape, 1)) >= _SMALLEST_GEMM
        if is_large and not is_lookup and "norm" not in path:
            others[_parted(name)[1].removesuffix(".weight")] = None
    return list(others)


def _parted(name: str) -> tuple[str, str]:
    """The block's name, and the rest."""
    return (parts[1], parts[2]) if (parts := _BLOCK.fullmatch(name)) else ("", name)


def _style(plan: Mapping[str, str], name: str) -> str:
    return next((style for pattern, style in plan.items() if fnmatchcase(f".{name}", f"*.{pattern}")), "")
