"""Reads a tensor's bytes as fast as the device can."""

import functools
from pathlib import Path

import torch

from gemmtune.kernels.cuda import compiler
from gemmtune.kernels.cuda.auxiliary import AuxiliaryKernel
from gemmtune.kernels.cuda.devices import describe
from gemmtune.kernels.cuda.launch_spec import Int64, Pointer, Struct
from gemmtune.kernels.families.instance import Launch

_KERNEL, _BLOCKS_AN_SM = AuxiliaryKernel(compiler.Source(Path(__file__).with_suffix(".cu")), threads=512), 4


def read_only(data: torch.Tensor) -> None:
    if compiler.target(describe(data.device)):
        _reader(data.device, data.nbytes // 16)(data)
    else:
        data.view(torch.int32).max()


@functools.lru_cache(maxsize=256)
def _reader(device: torch.device, chunks: int) -> Launch:
    argument: Struct = {"chunks": Pointer(0), "count": Int64(chunks), "sink": Int64(0)}
    return _KERNEL.bind(device, describe(device).sm_count * _BLOCKS_AN_SM, argument)
