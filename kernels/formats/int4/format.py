"""What identifies an int4 problem."""

from dataclasses import dataclass
from typing import ClassVar

from gemmtune.kernels.core.keys.dense import DenseKey


@dataclass(frozen=True)
class Int4Key(DenseKey):
    op: ClassVar[str] = "int4"
    bits: ClassVar[int] = 4
