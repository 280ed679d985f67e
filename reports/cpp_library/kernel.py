"""One kernel of the library, from its LaunchSpec."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.problem import Config, Device, Problem
from gemmtune.kernels.cuda.launch_spec import Int64, LaunchSpec, Pointer, TensorMap
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.families.nvrtc import NvrtcInstance

_TYPES = {int: "int32_t", Int64: "int64_t", Pointer: "const void*"}


@dataclass(frozen=True)
class Kernel:
    instance: NvrtcInstance[Any]
    spec: LaunchSpec  # of any one problem, since C++ fills in whatever depends on the sizes

    @classmethod
    def of(cls, key: DenseKey, config: Config, device: Device) -> "Kernel":
        refusal = f"{config} cannot be embedded for {key}"
        if reason := catalog.why_not(config, key, device):
            raise InputError(f"{refusal}: {reason}. Tune it again, or select other rows")
        if not isinstance(instance := catalog.instances(key)[config.instance], NvrtcInstance):
            way_out = f"Run `gemmtune deny '{instance.family}-*'` and tune again, or select other rows"
            raise InputError(f"{refusal}: only the hopper and ampere families have cubins. {way_out}")
        x = torch.empty(1, key.k, dtype=torch.half, device="meta")
        return cls(instance, instance.launch_spec(Problem(key, 1), config.kbatch, [x], device))

    @property
    def scheduler(self) -> str:
        """An expression that makes it for a variable `kbatch`."""
        rule: Any = self.spec.scheduler
        members = ("kbatch" if name == "kbatch" else str(value).lower() for name, value in rule._asdict().items())
        return f"{type(rule).__name__}{{{', '.join(members)}}}"

    @property
    def statements(self) -> Iterator[str]:
        """That fill in `argument`, from variables `call` and `scheduler`."""
        for name, offset, value in self.spec.argument.fields:
            member = name if name.startswith("scheduler.") else f"call.{name}"
            if isinstance(value, TensorMap):
                yield f"argument.tensor_map = {{&{member}, {offset}, {value.box_rows}}};"
            else:
                yield f"argument.put<{_TYPES[type(value)]}>({offset}, {member});"
