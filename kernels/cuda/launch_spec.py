"""A launch as a value: all that a launcher in any language needs, less the operands' addresses."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gemmtune.kernels.cuda.scheduler import Grid, Scheduler, Tiles


class Int64(NamedTuple):
    value: int


class Pointer(NamedTuple):
    """To the operand at this position in the call. An operand that is None gives null."""

    operand: int


class TensorMap(NamedTuple):
    """A TMA descriptor of an operand, which is copied in swizzled boxes of 128 bytes by `box_rows`."""

    operand: int
    box_rows: int
    stride_bytes: int
    row_bytes: int
    rows: int


SCRATCH = Pointer(-1)
Value = int | Int64 | Pointer | TensorMap
Struct = Mapping[str, "Value | Struct"]  # A C struct's members, in order. A plain int has 32 bits.
_SIZES_AND_ALIGNMENTS = {int: (4, 4), Int64: (8, 8), Pointer: (8, 8), TensorMap: (128, 64)}


class Field(NamedTuple):
    name: str  # such as out.bias
    offset: int
    value: Value


class Argument(NamedTuple):
    """The struct that a kernel takes, flattened."""

    size: int
    alignment: int
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, member: Value | Struct, name: str = "") -> "Argument":
        """Laid out by C's rules."""
        if not isinstance(member, Mapping):
            return cls(*_SIZES_AND_ALIGNMENTS[type(member)], (Field(name, 0, member),))
        size, alignment, fields = 0, 1, list[Field]()
        for own_name, own in member.items():
            part = cls.of(own, f"{name}.{own_name}" if name else own_name)
            start = size + -size % part.alignment
            fields += [Field(path, start + offset, value) for path, offset, value in part.fields]
            size, alignment = start + part.size, max(alignment, part.alignment)
        return cls(size + -size % alignment, alignment, tuple(fields))

    def pack(self, addresses: Sequence[int], encode: Callable[[int, int, int, int, int], bytes]) -> bytes:
        """The scratch's address comes last. `encode` takes a TensorMap's numbers, with an address for the operand."""
        content = bytearray(self.size)
        for _, offset, value in self.fields:
            if isinstance(value, int):
                struct.pack_into("i", content, offset, value)
            elif isinstance(value, TensorMap):
                struct.pack_into("128s", content, offset, encode(addresses[value.operand], *value[1:]))
            else:
                struct.pack_into("q", content, offset, addresses[value[0]] if isinstance(value, Pointer) else value[0])
        return bytes(content)


@dataclass(frozen=True)
class LaunchSpec:
    cubin: bytes
    entry: str
    threads: int
    shared_bytes: int
    scheduler: Scheduler[Any]  # the rule for the grid, the cluster and the scratch
    tiles: Tiles
    argument: Argument

    @property
    def grid(self) -> Grid:
        return self.scheduler.grid(self.tiles, self.scheduler.split(self.tiles))
