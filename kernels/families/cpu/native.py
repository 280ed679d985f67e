"""Builds main_loop.c on first use with the system's C compiler, and calls it."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from gemmtune.kernels.core.files import write_atomically
from gemmtune.kernels.core.keys.dense import TILE_K, TILE_N, DenseKey
from gemmtune.kernels.cuda.compiler import cache_folder
from gemmtune.kernels.formats.packed.layout import code_offsets

SOURCE = Path(__file__).with_name("main_loop.c")
FORMATS = ("int4", "int8")
# By torch's name for what the CPU has. Any other gets its architecture's baseline, which on Arm is NEON.
INSTRUCTIONS = {"AVX512": ("-mavx512f", "-mavx512vl", "-mfma"), "AVX2": ("-mavx2", "-mfma")}
OPTIONS = ("-O3", "-std=gnu11", "-ffp-contract=fast", "-fopenmp", "-fPIC", "-shared")
_PAIR_WORDS = 16


class Kernel(NamedTuple):
    key: DenseKey  # Its sizes play no part.
    entry: Callable[[object], None]
    order: torch.Tensor  # of a tile's values of K, as the codes are decoded

    def sums(self, x: torch.Tensor, tiles: torch.Tensor, block_n: int, block_k: int, parts: int) -> torch.Tensor:
        """x @ weights.T in float32, as [parts of K, M, N], with N padded to whole tiles."""
        key, (m, k), (n_tiles, k_tiles, tile_bytes) = self.key, x.shape, tiles.shape
        if k % TILE_K:
            x = F.pad(x, (0, -k % TILE_K))
        x = x.reshape(-1, TILE_K).float().gather(1, self.order.expand(m * k_tiles, -1))
        sums = x.new_zeros(parts, m, n_tiles * TILE_N)
        arguments = (
            *(x.data_ptr(), tiles.data_ptr(), sums.data_ptr()),
            *(m, n_tiles, k_tiles, tile_bytes, key.dtype == "bf16", key.zero_points),
            *(block_n // TILE_N, block_k // TILE_K, parts, torch.get_num_threads()),
        )
        self.entry((ctypes.c_int64 * len(arguments))(*arguments))
        return sums


@functools.lru_cache(maxsize=4096)
def kernel(key: DenseKey) -> Kernel | None:
    """None for other weight formats, and where nothing can be compiled."""
    if key.op not in FORMATS or not (library := _library(options(key, torch.backends.cpu.get_cpu_capability()))):
        return None
    return Kernel(key, library.gemm, _order(type(key)))


@functools.cache
def _order(key_type: type[DenseKey]) -> torch.Tensor:
    with torch.device("cpu"):
        word_codes, places = 32 // key_type.format.bits, code_offsets(key_type(TILE_N, TILE_K))[0]
    load, word, code = places // (word_codes * _PAIR_WORDS), places // word_codes % _PAIR_WORDS, places % word_codes
    return ((load * word_codes + code) * _PAIR_WORDS + word).argsort()


def options(key: DenseKey, capability: str) -> tuple[str, ...]:
    return *OPTIONS, *INSTRUCTIONS.get(capability, ()), f"-DBITS={key.bits}", f"-DTILE_GROUPS={key.tile_groups}"


@functools.cache
def _library(options: Sequence[str]) -> ctypes.CDLL | None:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *options]
    digest = hashlib.sha256(f"{SOURCE.read_text()} {command} {platform.machine()}".encode()).hexdigest()
    cached = cache_folder() / f"{digest[:32]}.so"
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, cached.name)
        try:
            subprocess.run([*command, SOURCE, "-o", built], check=True, capture_output=True)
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
