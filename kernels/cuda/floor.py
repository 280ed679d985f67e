"""Reads a tensor's bytes as fast as the device can."""

import functools
import struct
from collections.abc import Callable
from pathlib import Path

import torch

from gemmtune.kernels.cuda import compiler
from gemmtune.kernels.cuda.devices import describe

_THREADS, _BLOCKS_AN_SM = 512, 4


def read_only(data: torch.Tensor) -> None:
    if describe(data.device).capability and compiler.version():
        _reader(data.device)(struct.pack, "QQQ", data.data_ptr(), data.nbytes // 16, 0)
    else:
        data.view(torch.int32).max()


@functools.cache
def _reader(device: torch.device) -> Callable[..., None]:
    from gemmtune.kernels.cuda import driver

    target = describe(device)
    cubin = compiler.build(compiler.Source(Path(__file__).with_suffix(".cu")), "", target.arch)
    return driver.launcher(cubin, device.index, (target.sm_count * _BLOCKS_AN_SM, 1), _THREADS, 0)
