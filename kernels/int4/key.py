"""What identifies an int4 problem."""

from dataclasses import dataclass
from typing import ClassVar

from gemmtune.kernels.packed.key import PackedKey


@dataclass(frozen=True)
class Int4Key(PackedKey):
    op: ClassVar[str] = "int4"
    bits: ClassVar[int] = 4
