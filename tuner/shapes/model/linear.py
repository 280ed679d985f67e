"""One weight of a model, and what a server does with it."""

from dataclasses import dataclass, field
from typing import Literal

from gemmtune.tuner.shapes.counted import Stated

Split = Literal["n", "k", "none"]  # The side that tensor parallelism divides.


@dataclass(frozen=True)
class Linear:
    """Those of different blocks compare equal. A weight that joins q, k and v, or gate and up, is one for each part."""

    name: str  # Within its block, as checkpoints spell it; `*` stands for a routed expert's number.
    n: int
    k: int
    split: Split | None = None  # None where nothing settles it.
    fused_as: str | None = None
    may_fuse: bool = False  # Nothing settles whether a server fuses it with its neighbours.
    heads: int | None = None  # A split must not cut one.
    shared_heads: bool = False  # Ranks that outnumber these heads each hold a copy of one.
    experts: int = 0
    top_k: int = 0
    role: Stated = ()  # The fields of a `moe` key that say which of a layer's GEMMs it is.
    is_head: bool = False
    block: str = field(default="", compare=False)  # such as model.layers.3; empty outside the blocks
    aliases: tuple[str, ...] = field(default=(), compare=False)  # The full names that a quantiser may know it by.
