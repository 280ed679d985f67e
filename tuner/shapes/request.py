"""What a user asks to have tuned, on the command line, in Python or in a job file."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import FieldValue
from gemmtune.tuner.shapes import histogram, plan, sources
from gemmtune.tuner.shapes.counted import CountedShape
from gemmtune.tuner.shapes.presets import DEMO_MS, Shape, as_shapes, keys_for, parse_ms

if TYPE_CHECKING:
    from torch import nn
    from typing_extensions import TypeIs


@dataclass(frozen=True)
class Request:
    preset: str | None = None
    shapes: "Shape | str | Iterable[Shape | str] | nn.Module" = ()
    sources: Sequence[str | os.PathLike[str]] = ()
    tp: str | int | Iterable[int] | None = None
    fused: bool = True
    m: str | int | Iterable[int] | None = None
    op: str = "int4"
    fields: Mapping[str, FieldValue | None] = field(default_factory=dict)

    def cells(self) -> list[plan.Cell]:
        """Reads the sources, and refuses any mistake."""
        if not self.sources and (self.tp is not None or not self.fused):
            raise InputError("tensor parallelism and unfused layers apply only to a model's config")
        if _is_model(self.shapes):
            return self._model_cells(self.shapes)
        shapes, counted = as_shapes(self.shapes), list[CountedShape]()
        if self.preset is not None or shapes or not self.sources:
            counted += map(CountedShape, keys_for(shapes, self.preset, self.op, self.fields))
        for source in self.sources:
            counted += sources.read(source, tp=self.tp, fused=self.fused, op=self.op, fields=self.fields)
        m = DEMO_MS if self.m is None and self.preset == "demo" else self.m
        return plan.cells(counted, None if m is None else parse_ms(m))

    def files(self) -> list[Path]:
        """Those that it may read."""
        routing = histogram.named_file(self.fields.get(histogram.FIELD))
        return [*(Path(os.path.expanduser(each)) for each in self.sources), *filter(None, [routing])]  # noqa: PTH111

    def devices(self) -> list[str]:
        """Where a model's layers are. Other shapes are on no device."""
        if not _is_model(self.shapes):
            return []
        from gemmtune.tuner.shapes import loaded

        return loaded.devices(self.shapes)

    def _model_cells(self, model: "nn.Module") -> list[plan.Cell]:
        from gemmtune.tuner.shapes import loaded

        others = {"preset": self.preset, "sources": self.sources or None, "op": None if self.op == "int4" else self.op}
        fields = histogram.with_profile(self.op, self.fields)
        is_invariant, routing = fields.pop("batch_invariant", False), fields.pop("routing", "")
        if given := [name for name, value in (others | fields).items() if value is not None]:
            raise InputError(f"a model's layers say what to tune; leave out {given[0]}")
        shapes = loaded.read(model, routing)
        if is_invariant:
            shapes = [replace(each, key=each.key.as_batch_invariant()) for each in shapes]
        return plan.cells(shapes, None if self.m is None else parse_ms(self.m))


def _is_model(shapes: object) -> "TypeIs[nn.Module]":
    return hasattr(shapes, "named_modules")
