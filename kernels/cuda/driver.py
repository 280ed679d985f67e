"""Loads cubins and launches them on torch's current stream."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver as cu

# torch.cuda.current_stream() builds a Stream object, which takes longer than a launch.
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver reports {result[0].name}")
    return result[-1]


def version() -> str:
    """The kernel module's release where Linux shows it, and the CUDA version that the driver supports."""
    cuda = _checked(cu.cuDriverGetVersion())
    module = Path("/proc/driver/nvidia/version")
    release = re.findall(r"\d+\.\d+(?:\.\d+)?", module.read_text())[:1] if module.exists() else []
    return " ".join([*release, f"CUDA {cuda // 1000}.{cuda % 1000 // 10}"])


@functools.cache
def _context(index: int) -> Any:
    return _checked(cu.cuDevicePrimaryCtxRetain(_checked(cu.cuDeviceGet(index))))


@contextlib.contextmanager
def _on_device(index: int) -> Iterator[None]:
    _checked(cu.cuCtxPushCurrent(_context(index)))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


@functools.cache
def _load(cubin: bytes, shared_bytes: int, index: int) -> Any:
    """The kernel named `gemm`. Modules stay loaded for good, since captured graphs point into them."""
    mode = _checked(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        with _on_device(index):
            function = _checked(cu.cuModuleGetFunction(_checked(cu.cuModuleLoadData(cubin)), b"gemm"))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(cu.cuFuncSetAttribute(function, limit, shared_bytes))
            return function
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)


class Launcher:
    """A kernel with its grid. Calling it with the bytes of its one argument launches it."""

    def __init__(
        self, cubin: bytes, index: int, grid: tuple[int, int], threads: int, shared_bytes: int, cluster: int = 1
    ) -> None:
        self._function = _load(cubin, shared_bytes, index)
        self._index, self._context = index, int(_context(index))
        self._shape = grid, threads, shared_bytes, cluster
        self._configs: dict[int, Any] = {}

    def __call__(self, argument: bytes) -> None:
        if int(cu.cuCtxGetCurrent()[1]) != self._context:  # another device is current, or the thread is new
            with _on_device(self._index):
                return self(argument)
        stream = current_stream(self._index)  # type: ignore[misc]
        config = self._configs.get(stream) or self._configure(stream)
        pointer = ctypes.c_char_p(argument)  # Its address is an array of one pointer to the argument.
        result = cu.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointer), 0)
        if result[0]:
            _checked(result)
        return None

    def _configure(self, stream: int) -> Any:
        grid, threads, shared_bytes, cluster = self._shape
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.hStream = shared_bytes, cu.CUstream(stream)
        if cluster > 1:
            attribute = cu.CUlaunchAttribute()
            attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = attribute.value.clusterDim
            size.x, size.y, size.z = cluster, 1, 1
            config.attrs, config.numAttrs = [attribute], 1
        return self._configs.setdefault(stream, config)


@functools.lru_cache(maxsize=4096)  # torch's allocator hands out the same addresses again and again
def tensor_map(index: int, rows: int, columns: int, box_rows: int, address: int, stride: int) -> bytes:
    """A TMA descriptor of a 16-bit matrix, copied in swizzled boxes of 64 columns."""
    with _on_device(index):
        descriptor = _checked(
            cu.cuTensorMapEncodeTiled(
                cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                2,
                address,
                [cu.cuuint64_t(columns), cu.cuuint64_t(rows)],
                [cu.cuuint64_t(stride * 2)],
                [cu.cuuint32_t(64), cu.cuuint32_t(box_rows)],
                [cu.cuuint32_t(1), cu.cuuint32_t(1)],
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    return ctypes.string_at(descriptor.getPtr(), 128)
