"""Follows a LaunchSpec, on torch's current stream."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gemmtune.kernels.cuda import driver
from gemmtune.kernels.cuda.launch_spec import LaunchSpec

Launch = Callable[..., None]  # takes a call's operands: its inputs, some of which may be None, and then its outputs
SHARED_SCRATCH_BYTES = 4 << 20


def launcher(spec: LaunchSpec, index: int) -> Launch:
    """Every eager call goes through this, so it keeps to local names, plain loops and what torch.cuda wraps."""
    function, grid = driver.load(spec.cubin, spec.entry, spec.shared_bytes, index), spec.grid
    shape, scratch_bytes = ((grid.x, grid.y), spec.threads, spec.shared_bytes, grid.cluster), grid.scratch_bytes
    current_stream, current_device = torch._C._cuda_getCurrentRawStream, torch._C._cuda_getDevice
    allocate, free = torch._C._cuda_cudaCachingAllocator_raw_alloc, torch._C._cuda_cudaCachingAllocator_raw_delete
    may_share = 0 < scratch_bytes <= SHARED_SCRATCH_BYTES

    def prepare(stream: int, *addresses: int) -> driver.Send:
        argument = spec.argument.pack(addresses, functools.partial(driver.tensor_map, index))
        return driver.sender(function, driver.launch_config(*shape, stream), argument)

    def launch(*operands: torch.Tensor | None) -> None:
        stream, scratch = current_stream(index), 0
        recipe: list[Any] = [prepare, stream]
        for each in operands:
            recipe.append(0 if each is None else each.data_ptr())
        is_sharing = may_share and not stream
        if scratch_bytes and not is_sharing:  # Scratch of its own makes a call safe in any stream or graph.
            if current_device() == index:
                scratch = allocate(scratch_bytes, stream)
            else:
                scratch = torch.cuda.caching_allocator_alloc(scratch_bytes, index, stream)
        recipe.append(_shared_scratch(index) if is_sharing else scratch)
        try:
            send = _prepared(*recipe)
            if send()[0]:  # Perhaps another device is current, or this thread has not used CUDA yet.
                with driver.on_device(index):
                    driver.checked(send())
        finally:
            if scratch:
                free(scratch)

    return launch


@functools.cache
def _shared_scratch(index: int) -> int:
    """For the default stream, which runs one kernel at a time and is never captured. Allocating takes a call 1 us."""
    return int(torch.cuda.caching_allocator_alloc(SHARED_SCRATCH_BYTES, index, 0))


# torch's allocator hands out the same addresses again and again, so most calls find their argument packed.
@functools.lru_cache(maxsize=1 << 14)
def _prepared(prepare: Callable[..., driver.Send], *numbers: int) -> driver.Send:
    return prepare(*numbers)
