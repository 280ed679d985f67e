"""Reads a tensor's bytes as fast as the device can."""

import functools
from pathlib import Path

import torch

from gemmtune.kernels.cuda import compiler
from gemmtune.kernels.cuda.devices import describe
from gemmtune.kernels.cuda.launch_spec import Argument, Int64, LaunchSpec, Pointer
from gemmtune.kernels.cuda.scheduler import ClusterScheduler, Tiles
from gemmtune.kernels.families.instance import Launch

_THREADS, _BLOCKS_AN_SM = 512, 4


def read_only(data: torch.Tensor) -> None:
    if arch := compiler.target(describe(data.device)):
        _reader(data.device, arch, data.nbytes // 16)(data)
    else:
        data.view(torch.int32).max()


@functools.lru_cache(maxsize=256)
def _reader(device: torch.device, arch: str, chunks: int) -> Launch:
    from gemmtune.kernels.cuda.launcher import launcher

    cubin = compiler.build(compiler.Source(Path(__file__).with_suffix(".cu")), "", arch)
    argument = Argument.of({"chunks": Pointer(0), "count": Int64(chunks), "sink": Int64(0)})
    scheduler, tiles = ClusterScheduler(1, one_row=True), Tiles(describe(device).sm_count, _BLOCKS_AN_SM, 1)
    return launcher(LaunchSpec(cubin, "gemm", _THREADS, 0, scheduler, tiles, argument), device.index)
