"""Builds main_loop.c on first use with the system's C compiler, and calls it."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import struct
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from gemmtune.kernels.core.files import write_atomically
from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.cuda.compiler import cache_folder
from gemmtune.kernels.families.cpu.macros import macros
from gemmtune.kernels.families.cpu.schedule import Schedule
from gemmtune.kernels.families.instance import python_source_hash
from gemmtune.kernels.formats.tensors import TORCH_DTYPES

MAIN_LOOP = Path(__file__).with_name("main_loop.c")
SOURCES = (MAIN_LOOP, *sorted(MAIN_LOOP.parent.glob("*.h")))
# By torch's name for what the CPU has. Any other gets its architecture's baseline, which on Arm is NEON.
INSTRUCTIONS = {"AVX512": ("-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"), "AVX2": ("-mavx2", "-mfma")}
# Where it may replace temporaries (TER), gcc moves all of a loop's loads ahead of its arithmetic, and spills.
OPTIONS = ("-O2", "-std=gnu11", "-ffp-contract=off", "-fno-tree-ter", "-fopenmp", "-fPIC", "-shared")
_TYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}  # matrix.h's


class Kernel(NamedTuple):
    entry: Callable[[bytes], bool]
    format: tuple[int, int, int]  # the end of decoder.h's Weights

    def __call__(
        self, schedule: Schedule, x: torch.Tensor, tiles: torch.Tensor, out: torch.Tensor, addends: list[torch.Tensor]
    ) -> None:
        """A `Multiply`. Each use of a tensor counts here, since a layer's weights leave the interpreter cold."""
        (m, k), n, (_, row_tiles, tile_bytes) = x.shape, out.shape[1], tiles.shape
        values = [tiles.data_ptr(), row_tiles * tile_bytes, *self.format, m, n, k]
        values += schedule.block_m, schedule.block_n, schedule.block_k, schedule.parts(k)
        values += torch.get_num_threads(), len(addends)
        copies = []  # They must outlive the call.
        for matrix in (x, out, *addends):
            if (strides := matrix.stride())[-1] != 1 and matrix.shape[-1] > 1:
                copies.append(matrix := matrix.contiguous())
                strides = matrix.stride()
            values += matrix.data_ptr(), strides[0] if len(strides) > 1 else 0, _TYPES[matrix.dtype]
        if not self.entry(struct.pack(f"{len(values)}q", *values)):
            raise MemoryError(f"there is no memory for the sums of {min(m, schedule.block_m)} rows of {n}")


@functools.lru_cache(maxsize=4096)
def kernel(key: DenseKey, activations: torch.dtype) -> Kernel | None:
    """None where it cannot read the format, or cannot be compiled."""
    capability = torch.backends.cpu.get_cpu_capability()
    flags = options(key, capability, capability == "AVX512" and activations == torch.bfloat16 and _has_fast_bf16_dot())
    if flags is None or (library := _library(flags)) is None:
        return None
    library.gemm.restype = ctypes.c_bool
    return Kernel(library.gemm, (key.tile_bytes, key.tile_groups, _TYPES[TORCH_DTYPES[key.dtype]]))


def options(key: DenseKey, capability: str, bf16_dot: bool = False) -> tuple[str, ...] | None:
    if (defined := macros(key, bf16_dot)) is None:
        return None
    instructions = *INSTRUCTIONS.get(capability, ()), *["-mavx512bf16"] * bool(defined["BF16_DOT"])
    return *OPTIONS, *instructions, *(f"-D{name}={value}" for name, value in defined.items())


@functools.cache
def _has_fast_bf16_dot() -> bool:
    """On AMD's cores the instruction does twice the work of a multiply-add in the same time. Intel's is unmeasured."""
    with contextlib.suppress(OSError):
        return {"AuthenticAMD", "avx512_bf16"} <= set(Path("/proc/cpuinfo").read_text().split())
    return False


@functools.cache
def _library(options: Sequence[str]) -> ctypes.CDLL | None:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *options]
    digest = hashlib.sha256(f"{python_source_hash(*SOURCES)} {command} {platform.machine()}".encode()).hexdigest()
    cached = cache_folder() / f"{digest[:32]}.so"
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, cached.name)
        try:
            subprocess.run([*command, MAIN_LOOP, "-o", built], check=True, capture_output=True)
            library = ctypes.CDLL(str(built))
        except (OSError, subprocess.CalledProcessError):
            _warn_once(command[0])
            return None
        with contextlib.suppress(OSError):  # A cache that cannot be written costs time only.
            cached.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(cached, built.read_bytes())
        return library


@functools.cache
def _warn_once(compiler: str) -> None:
    cause = f"gemmtune cannot build its CPU kernels with {compiler}, so a far slower path serves"
    warnings.warn(f"{cause}. Install gcc, or set CC to a C compiler that has OpenMP.", stacklevel=1)
