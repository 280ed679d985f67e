"""What our two quantizers share. transformers loads a model's dense tensors, and leaves the others to them.

While it loads, each slot holds a dense stand-in of one element. So transformers' own code for initialising, tying and
placing weights meets the modules that it expects, and the stand-in shows where `device_map` wants the packed layer.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.engines.transformers.rounding import Rounding
from gemmtune.kernels.formats.tensors import TORCH_DTYPES
from gemmtune.kernels.models.quantization.scheme import Quantization
from gemmtune.kernels.models.slots import Slot, fill, mark_packed


class Request(QuantizationConfigMixin):
    def __init__(
        self, rounding: Rounding | None, quantization: Quantization | None, device: torch.device | None
    ) -> None:
        self.rounding, self.quantization, self.device = rounding, quantization, device
        self.quant_method: Any = "gemmtune-stored" if rounding is None else "gemmtune-rounded"

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


class Quantizer(HfQuantizer, ConversionOps):
    is_trainable = False

    def __init__(self, request: Request, **options: Any) -> None:
        super().__init__(request, **options)
        self.request, self.slots = request, dict[str, Slot]()

    def choose(self, model: Any, files: Sequence[Path]) -> list[Slot]:
        raise NotImplementedError

    def receive(self, slot: Slot, weight: Tensor) -> None:
        """A tensor under the name of the slot's dense weight, as some formats' codes are too. It is then dropped."""

    def size(self, slot: Slot) -> int:
        """In bytes, once packed."""
        raise NotImplementedError

    def layer(self, model: Any, slot: Slot) -> nn.Module:
        raise NotImplementedError

    def finish(self, model: Any, report: Mapping[str, Any]) -> None:
        """Fills the slots, and leaves a model that needs no quantizer. `report` is transformers' loading info."""
        if missing := report["missing_keys"]:  # transformers would only warn, and make the values up.
            raise InputError(f"it lacks {min(missing)}; check for a missing shard, and that the config is its own")
        # With a quantizer, some releases of transformers report no mismatch, and keep the tensor.
        loaded = ((name, model.get_parameter_or_buffer(name).shape, shape) for name, shape in self._shapes.items())
        for name, found, shape in (*report["mismatched_keys"], *loaded):
            if found != shape:
                raise InputError(f"{name} is {list(found)} here but {list(shape)} in the model; check its config")
        for slot in self.slots.values():
            fill(model, slot, self.layer(model, slot))
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        mark_packed(model)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        self.dtype = dtype if dtype in TORCH_DTYPES.values() else torch.float16
        return self.dtype

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.slots

    def get_quantize_ops(self) -> ConversionOps:
        return self

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Tensor]:  # type: ignore[override]
        arrived = {name: value[0] if isinstance(value, list) else value for name, value in input_dict.items()}
        for name in arrived.keys() & self.slots.keys():
            weight = arrived[name]
            self.receive(self.slots[name], weight)
            arrived[name] = weight.new_zeros([1] * weight.dim(), dtype=self.dtype)
        return arrived

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self.size(self.slots[param_name]) / param.numel() if param_name in self.slots else param.element_size()

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if not isinstance(device_map, dict):
            return
        offloaded = {"disk"} if set(map(str, device_map.values())) <= {"cpu", "disk"} else {"cpu", "disk"}
        for name, slot in self.slots.items():
            if (place := str(get_device(device_map, name))) in offloaded:
                raise InputError(
                    f"packed layers cannot be offloaded, and {slot.owner} would go to {place}; change device_map"
                )

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self.slots = {each.weight: each for each in self.choose(model, [*map(Path, options["checkpoint_files"])])}
        replaced = {name for each in self.slots.values() for name in each.tensors}
        self._shapes = {name: each.shape for name, each in model.named_parameters() if name not in replaced}
        self.validate_environment(device_map=options["device_map"])
