"""`swap_linears`."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.models.linear import Int4Linear
from gemmtune.kernels.models.naming import naming
from gemmtune.kernels.models.quantization.scheme import HEAD
from gemmtune.kernels.models.slots import dense_experts, mark_packed


def swap_linears(
    model: nn.Module, group_size: int = 128, *, zero_points: bool = False, skip: str | Iterable[str] | None = None
) -> list[str]:
    """Replaces the model's `nn.Linear` layers with `Int4Linear`, all or none, and returns their names.

    `skip` names layers to leave, by the end of their dotted names and with shell wildcards. It defaults to `lm_head`.
    """
    # A subclass has a forward of its own, or a parent that reads its weight, as in nn.MultiheadAttention.
    linears = {name: each for name, each in model.named_modules(remove_duplicate=False) if type(each) is nn.Linear}
    if "" in linears:
        raise InputError("a lone nn.Linear cannot be replaced in place; use Int4Linear.from_linear")
    skipped = {linears[name] for name in named(list(linears), HEAD if skip is None else skip, skip is not None)}
    # This parent's fast path hands its layers' weights straight to a dense kernel.
    encoders = [each for each in model.modules() if isinstance(each, nn.TransformerEncoderLayer)]
    skipped.update(linear for each in encoders for linear in (each.linear1, each.linear2))
    chosen = {name: linear for name, linear in linears.items() if linear not in skipped}
    is_dense = bool(chosen) and all(hasattr(each, "weight") for each in chosen.values())
    if getattr(model, "is_quantized", False) and not is_dense:
        raise InputError("transformers loaded this model quantised; load it with gemmtune.kernels.from_pretrained")
    if not chosen:
        raise InputError(f"this {type(model).__name__} has no nn.Linear layer left to swap")

    replacements: dict[nn.Linear, Int4Linear] = {}  # A layer that has two names stays one layer.
    for name, linear in chosen.items():
        if linear not in replacements:
            with naming(name):
                replacements[linear] = Int4Linear.from_linear(linear, group_size, zero_points=zero_points)
    for name, linear in chosen.items():
        model.set_submodule(name, replacements[linear].train(linear.training))
    mark_packed(model)
    if experts := dense_experts(model):
        way = "from_pretrained(..., quantize='int4') quantises them"
        warnings.warn(
            f"the stacked experts of {len(experts)} blocks, such as {experts[0]}, stay dense; {way}", stacklevel=2
        )
    return list(chosen)


def named(names: list[str], patterns: str | Iterable[str], required: bool = True) -> list[str]:
    """The names that end in one of `skip`'s patterns."""
    chosen = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [name for name in names if fnmatchcase(f".{name}", f"*.{pattern}")]
        if required and not found:
            raise InputError(f"skip={pattern!r} matches no nn.Linear; take names from model.named_modules()")
        chosen += found
    return chosen
