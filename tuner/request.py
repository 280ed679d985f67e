"""What a user asks to have tuned, on the command line, in Python or in a job file."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gemmtune.kernels.errors import InputError
from gemmtune.kernels.problem import FieldValue
from gemmtune.tuner import plan, sources
from gemmtune.tuner.shapes import DEMO_MS, Shape, keys_for, parse_ms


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
        demands = [*map(sources.Demand, keys_for(self.shapes, self.preset, self.op, self.fields))] if is_named else []
        for source in self.sources:
            demands += sources.read(source, tp=self.tp, fused=self.fused, op=self.op, fields=self.fields)
        m = DEMO_MS if self.m is None and self.preset == "demo" else self.m
        return plan.cells(demands, None if m is None else parse_ms(m))
