"""What a user asks to have tuned, on the command line, in Python or in a job file."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import FieldValue
from gemmtune.tuner.shapes import plan, sources
from gemmtune.tuner.shapes.counted import CountedShape
from gemmtune.tuner.shapes.presets import DEMO_MS, Shape, as_shapes, keys_for, parse_ms


@dataclass(frozen=True)
class Request:
    preset: str | None = None
    shapes: Shape | str | Iterable[Shape | str] = ()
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
        shapes, counted = as_shapes(self.shapes), list[CountedShape]()
        if self.preset is not None or shapes or not self.sources:
            counted += map(CountedShape, keys_for(shapes, self.preset, self.op, self.fields))
        for source in self.sources:
            counted += sources.read(source, tp=self.tp, fused=self.fused, op=self.op, fields=self.fields)
        m = DEMO_MS if self.m is None and self.preset == "demo" else self.m
        return plan.cells(counted, None if m is None else parse_ms(m))
