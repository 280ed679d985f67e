"""The CUDA driver's calls, behind plain values."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cuda.bindings import driver as cu

Send = Callable[[], tuple[Any, ...]]


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver reports {result[0].name}")
    return result[-1]


def version() -> str:
    """The kernel module's release where Linux shows it, and the CUDA version that the driver supports."""
    cuda = checked(cu.cuDriverGetVersion())
    module = Path("/proc/driver/nvidia/version")
    release = re.findall(r"\d+\.\d+(?:\.\d+)?", module.read_text())[:1] if module.exists() else []
    return " ".join([*release, f"CUDA {cuda // 1000}.{cuda % 1000 // 10}"])


@functools.cache
def _context(index: int) -> Any:
    return checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(index))))


@contextlib.contextmanager
def on_device(index: int) -> Iterator[None]:
    checked(cu.cuCtxPushCurrent(_context(index)))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate device memory while a graph is being captured."""
    mode = checked(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)


@functools.cache
def load(cubin: bytes, entry: str, shared_bytes: int, index: int) -> Any:
    """Modules stay loaded for good, since captured graphs point into them."""
    with relaxed_capture(), on_device(index):
        function = checked(cu.cuModuleGetFunction(checked(cu.cuModuleLoadData(cubin)), entry.encode()))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cu.cuFuncSetAttribute(function, limit, shared_bytes))
        return function


@functools.cache
def max_cluster(cubin: bytes, entry: str, threads: int, shared_bytes: int, index: int) -> int:
    """The most blocks of this kernel that a cluster may have. A small partition of a GPU holds fewer than 8."""
    function, config = load(cubin, entry, shared_bytes, index), launch_config((1, 1), threads, shared_bytes, 1, 0)
    with on_device(index):
        return max(1, int(checked(cu.cuOccupancyMaxPotentialClusterSize(function, config))))


def sender(function: Any, config: Any, argument: bytes) -> Send:
    return functools.partial(cu.cuLaunchKernelEx, config, function, ctypes.c_char_p(argument), 0)


@functools.lru_cache(maxsize=4096)
def launch_config(grid: tuple[int, int], threads: int, shared_bytes: int, cluster: int, stream: int) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = cu.CUstream(stream or cu.CU_STREAM_LEGACY)  # To cuda-bindings, 0 may mean a stream per thread.
    if cluster > 1:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


@functools.lru_cache(maxsize=4096)
def tensor_map(index: int, address: int, box_rows: int, stride_bytes: int, row_bytes: int, rows: int) -> bytes:
    """The descriptor that a launch_spec.TensorMap stands for."""
    with on_device(index):
        descriptor = checked(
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
