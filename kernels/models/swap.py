"""`swap_linears`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.models.linear import Int4Linear
from gemmtune.kernels.models.naming import naming

OUTPUT_HEAD = "lm_head"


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
    skipped = {linears[name] for name in _skipped(list(linears), skip)}
    # This parent's fast path hands its layers' weights straight to a dense kernel.
    encoders = [each for each in model.modules() if isinstance(each, nn.TransformerEncoderLayer)]
    skipped.update(linear for each in encoders for linear in (each.linear1, each.linear2))
    chosen = {name: linear for name, linear in linears.items() if linear not in skipped}
    if not chosen:
        raise InputError(f"this {type(model).__name__} has no nn.Linear layer left to swap")

    replacements: dict[nn.Linear, Int4Linear] = {}  # A layer that has two names stays one layer.
    for name, linear in chosen.items():
        if linear not in replacements:
            with naming(name):
                replacements[linear] = Int4Linear.from_linear(linear, group_size, zero_points=zero_points)
    for name, linear in chosen.items():
        model.set_submodule(name, replacements[linear].train(linear.training))
    return list(chosen)


def _skipped(names: list[str], skip: str | Iterable[str] | None) -> list[str]:
    skipped = []
    for pattern in [OUTPUT_HEAD] if skip is None else [skip] if isinstance(skip, str) else skip:
        found = [name for name in names if fnmatchcase(f".{name}", f"*.{pattern}")]
        if not found and skip is not None:
            raise InputError(f"skip={pattern!r} matches no nn.Linear; take names from model.named_modules()")
        skipped += found
    return skipped
