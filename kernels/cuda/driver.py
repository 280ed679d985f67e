"""Loads cubins and launches them on torch's current stream."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver as cu

_Send = Callable[[], tuple[Any, ...]]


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


def launcher(
    cubin: bytes, index: int, grid: tuple[int, int], threads: int, shared_bytes: int, cluster: int = 1
) -> Callable[..., None]:
    """launch(pack, *values) runs the kernel with the argument pack(*values).

    A closure, since every eager call goes through it and attribute look-ups would show.
    """
    function = _load(cubin, shared_bytes, index)
    # torch.cuda.current_stream() builds a Stream object, which takes longer than a launch.
    current_stream = torch._C._cuda_getCurrentRawStream
    config_for = functools.cache(functools.partial(_launch_config, grid, threads, shared_bytes, cluster))

    def prepare(stream: int, pack: Callable[..., bytes], *values: object) -> _Send:
        content = pack(*values)
        padded = content + bytes(-len(content) % 64)  # The driver copies the struct's padding too.
        return functools.partial(cu.cuLaunchKernelEx, config_for(stream), function, ctypes.c_char_p(padded), 0)

    def launch(*recipe: object) -> None:
        send = _prepared(prepare, current_stream(index), recipe)
        if send()[0]:  # Perhaps another device is current, or this thread has not used CUDA yet.
            with _on_device(index):
                _checked(send())

    return launch


# torch's allocator hands out the same addresses again and again, so most calls find their launch ready.
@functools.lru_cache(maxsize=1 << 14)
def _prepared(prepare: Callable[..., _Send], stream: int, recipe: tuple[object, ...]) -> _Send:
    return prepare(stream, *recipe)


def _launch_config(grid: tuple[int, int], threads: int, shared_bytes: int, cluster: int, stream: int) -> Any:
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
    return config


@functools.lru_cache(maxsize=4096)
def tensor_map(index: int, box_rows: int, address: int, stride_bytes: int, row_bytes: int, rows: int) -> bytes:
    """A TMA descriptor of a 16-bit matrix, copied in swizzled boxes of 64 columns."""
    with _on_device(index):
        descriptor = _checked(
            cu.cuTensorMapEncodeTiled(
                cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                2,
                address,
                [cu.cuuint64_t(row_bytes // 2), cu.cuuint64_t(rows)],
                [cu.cuuint64_t(stride_bytes)],
                [cu.cuuint32_t(64), cu.cuuint32_t(box_rows)],
                [cu.cuuint32_t(1), cu.cuuint32_t(1)],
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    return ctypes.string_at(descriptor.getPtr(), 128)
