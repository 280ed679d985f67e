"""The small kernels that run before or after a GEMM. They have no instances, so nothing of them is tuned."""

from collections.abc import Callable, Mapping

import torch

from gemmtune.kernels.core.problem import Device
from gemmtune.kernels.cuda import compiler, devices
from gemmtune.kernels.cuda.launch_spec import Argument, LaunchSpec, Struct
from gemmtune.kernels.cuda.scheduler import ClusterScheduler, Tiles


class AuxiliaryKernel:
    """The file NAME.cu defines `gemmtune_NAME(Arguments)`, and finds THREADS and `constants` in instance.cuh."""

    def __init__(self, source: compiler.Source, threads: int, constants: Mapping[str, int] | None = None) -> None:
        self._source, self._threads = source, threads
        self._header = compiler.defines({"THREADS": threads, **(constants or {})})
        self._cubins: dict[Device, bytes] = {}

    def cubin(self, device: Device) -> bytes:
        """Needs no GPU."""
        if device not in self._cubins:
            self._cubins[device] = compiler.build(self._source, self._header, compiler.target(device) or device.arch)
        return self._cubins[device]

    def bind(self, device: torch.device, blocks: int, argument: Struct, shared_bytes: int = 0) -> Callable[..., None]:
        from gemmtune.kernels.cuda import launcher

        kernel = self.cubin(devices.describe(device)), f"gemmtune_{self._source.path.stem}", self._threads, shared_bytes
        one_row = ClusterScheduler(1, one_row=True), Tiles(blocks, 1, 1)
        return launcher.launcher(LaunchSpec(*kernel, *one_row, Argument.of(argument)), device.index)
