"""A key field from outside the package."""

from dataclasses import dataclass, field

from gemmtune.kernels.formats.int4.format import Int4Key


@dataclass(frozen=True)
class TaggedKey(Int4Key):
    tag: str = field(default="", kw_only=True)
