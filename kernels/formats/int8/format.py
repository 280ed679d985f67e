"""What identifies an int8 problem."""

from dataclasses import dataclass
from typing import ClassVar

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL, DenseKey


@dataclass(frozen=True)
class Int8Key(DenseKey):
    op: ClassVar[str] = "int8"
    bits: ClassVar[int] = 8
    group_size: int = PER_CHANNEL

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.zero_points:
            raise InputError("there is no kernel for 8-bit weights with zero points; quantise them symmetrically")
