"""Finds and describes torch devices, and allocates on them."""

import functools
import math
import platform
import re
from collections.abc import Callable

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Device, Environment
from gemmtune.kernels.cuda import compiler


def find_device(name: str | torch.device | None) -> torch.device:
    """The device that a user named, with its index; by default the current GPU, or else the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not (parts := re.fullmatch(r"cpu|cuda(?::(\d{1,3}))?", str(name))):
        raise InputError(f"the device must be cpu, cuda or cuda:N, not {name!r}")
    if parts[0] == "cpu":
        return torch.device("cpu")
    if int(parts[1] or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no device {name}: torch sees {torch.cuda.device_count()} GPUs")
    try:
        torch.cuda.init()  # The count came from NVML, which works under any driver.
    except RuntimeError as error:
        raise InputError(
            f"torch {torch.__version__} cannot use the GPU: {str(error).partition('. ')[0].splitlines()[0]}. "
            "Update the driver (CUDA 13 needs 580), install a torch that was built for yours, or use the device cpu"
        ) from None
    return torch.device("cuda", int(parts[1] or torch.cuda.current_device()))


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(f"{device.type} {platform.machine()}", device.type, 1)
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Device(gpu.name, arch, gpu.multi_processor_count)


def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """Makes empty tensors. On the current GPU it takes the short cut that Inductor's code does, which saves 1 us."""
    anywhere = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type != "cuda":
        return anywhere
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    here, current, index = torch._C._dynamo.guards._empty_strided_cuda, torch._C._cuda_getDevice, device.index  # type: ignore[attr-defined]
    return lambda: here(shape, strides, dtype) if current() == index else anywhere()


@functools.cache
def environment(device: torch.device) -> Environment:
    target = describe(device)
    if target.capability:
        from gemmtune.kernels.cuda import driver

        return Environment(target, driver.version(), compiler.version() or "none", str(torch.__version__))
    if torch.version.hip and device.type == "cuda":
        return Environment(target, f"HIP {torch.version.hip}", f"Triton {_triton_version()}", str(torch.__version__))
    return Environment(target, "none", "none", str(torch.__version__))


def _triton_version() -> str:
    import triton  # Its distribution's name differs between ROCm builds.

    return str(triton.__version__)
