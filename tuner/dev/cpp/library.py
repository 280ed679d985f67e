"""Builds an exported library, and calls its C interface."""

import ctypes
import importlib.metadata
import os
import subprocess
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.problem import Config


class Status(ctypes.Structure):
    _fields_ = (("code", c_int), ("message", c_char_p))


class Format(ctypes.Structure):
    _fields_ = (("weights", c_char_p), ("dtype", c_char_p), ("group_size", c_int), ("zero_points", c_int))

    @classmethod
    def of(cls, key: DenseKey) -> "Format":
        return cls(key.op.encode(), key.dtype.encode(), key.group_size, key.zero_points)


class Weights(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("format", Format))


class Workspace(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t))


class _Config(ctypes.Structure):
    _fields_ = (("instance", c_char_p), ("kbatch", c_int), ("is_tuned", c_int))


_SIZES = (c_int64,) * 3
_ARGUMENTS = {
    "packed_bytes": (Format, c_int64, c_int64, c_void_p),
    "pack": (Format, c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_void_p, c_size_t),
    "pack_fp4": (Format, c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_void_p, c_size_t),
    "workspace_bytes": (Format, *_SIZES, c_void_p),
    "find_config": (Format, *_SIZES, c_void_p),
    "load": (c_void_p,),
    "gemm": (c_void_p, c_int64, Weights, c_void_p, c_void_p, *_SIZES, Workspace, c_void_p),
}


class StatusError(Exception):
    """Its arguments are the code and the message."""


def cuda_root() -> Path:
    """The folder with include/cuda.h that pip's nvidia-cuda-runtime makes."""
    runtime = importlib.metadata.distribution("nvidia-cuda-runtime")
    return next(Path(each.locate()).parents[1] for each in runtime.files or () if each.name == "cuda.h")


def cmake(source: Path, build: Path, **variables: object) -> None:
    settings = {"CUDAToolkit_ROOT": cuda_root(), "CMAKE_CXX_FLAGS": "-Wall -Wextra -Werror"} | variables
    configure = ["-S", source, "-B", build, *(f"-D{name}={value}" for name, value in settings.items())]
    for arguments in (configure, ["--build", build, "--parallel", os.cpu_count()]):
        subprocess.run(["cmake", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


class Library:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))

    def call(self, name: str, *arguments: Any) -> None:
        function = getattr(self._library, f"gemmtune_{name}")
        function.argtypes, function.restype = _ARGUMENTS[name], Status
        status = function(*(each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments))
        if status.code:
            raise StatusError(status.code, status.message.decode())

    def pack(
        self, key: DenseKey, codes: torch.Tensor, scales: torch.Tensor, extras: torch.Tensor | None
    ) -> torch.Tensor:
        """`extras` are the zero points, or FP4's tensor scales."""
        self.call("packed_bytes", Format.of(key), key.n, key.k, byref(size := c_size_t()))
        packed = torch.empty(size.value, dtype=torch.uint8)
        packer = "pack_fp4" if key.format.has_row_scales else "pack"
        self.call(packer, Format.of(key), codes, scales, extras, key.n, key.k, packed, size)
        return packed

    def workspace_bytes(self, key: DenseKey, max_m: int) -> int:
        self.call("workspace_bytes", Format.of(key), max_m, key.n, key.k, byref(size := c_size_t()))
        return size.value

    def find_config(self, key: DenseKey, m: int) -> tuple[Config, bool]:
        """And whether the shape is tuned."""
        self.call("find_config", Format.of(key), m, key.n, key.k, byref(found := _Config()))
        return Config(found.instance.decode(), found.kbatch), bool(found.is_tuned)

    def gemm(self, key: DenseKey, operands: tuple[Any, ...], workspace: torch.Tensor) -> None:
        """The operands are x, the packed weights, the bias and the output. It runs on torch's current stream."""
        x, w, bias, out = operands
        weights, scratch = Weights(w.data_ptr(), Format.of(key)), Workspace(workspace.data_ptr(), workspace.nbytes)
        stream = torch.cuda.current_stream(x.device).cuda_stream
        self.call("gemm", x, x.stride(0), weights, bias, out, len(x), key.n, key.k, scratch, stream)
