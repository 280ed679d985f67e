"""What a user asks to have tuned, on the command line, in Python or in a job file."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import FieldValue
from gemmtune.tuner.shapes import plan, sources
from gemmtune.tuner.shapes.presets import DEMO_MS, Shape, keys_for, parse_ms


@dataclass(frozen=True)
class Request:
    preset: str | None = None
    shapes: Sequence[Shape | str] = ()
    sources: Sequence[str | os.PathLike[str]] = ()
    tp: str | Iterable[int] | None = None
    fused: bool = True
    m: str | Iterable[int] | None = None
    op: str = "int4"
    fields: Mapping[str, FieldValue | None] = field(default_factory=dict)

    def cells(self) -> list[plan.Cell]:
        """Reads the sources, and refuses any mistake."""
        if not self.sources and (self.tp is not None or not self.fused):
            raise InputError("tensor parallelism and unfused layers apply only to a model's config")
        is_named = self.preset is not None or self.shapes or not self.sources
        counted_shapes = (
            [*map(sources.CountedShape, keys_for(self.shapes, self.preset, self.op, self.fields))] if is_named else []
        )
        for source in self.sources:
            counted_shapes += sources.read(source, tp=self.tp, fused=self.fused, op=self.op, fields=self.fields)
        m = DEMO_MS if self.m is None and self.preset == "demo" else self.m
        return plan.cells(counted_shapes, None if m is None else parse_ms(m))
