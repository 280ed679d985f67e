"""Linear layers."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels.linear import MPLinearKernel, MPLinearLayerConfig
from vllm.scalar_type import scalar_types

from gemmtune.kernels.engines.vllm import dequantised
from gemmtune.kernels.engines.vllm.fp4_linear import GemmtuneFp4LinearMethod, is_fp4
from gemmtune.kernels.engines.vllm.policy import Kind, Matchup
from gemmtune.kernels.engines.vllm.replacement import Replacement
from gemmtune.kernels.models.codes import pack_codes
from gemmtune.kernels.models.formats import decode_compressed
from gemmtune.kernels.models.gated import GatedLinear
from gemmtune.kernels.models.linear import PackedLinear, linear_for

# Other methods hold the same kernels, but may have them quantise the activations.
METHODS = ("AutoGPTQLinearMethod", "AutoAWQMarlinLinearMethod", "CompressedTensorsWNA16")
W4A8 = "CompressedTensorsW4A8Fp8"  # Its files are W4A16's, and its only groups are of 128.
WEIGHT_TYPES = ((scalar_types.uint4b8, False), (scalar_types.uint4, True), (scalar_types.uint8b128, False))


def replacement_for(layer: nn.Module) -> Replacement[PackedLinear] | str:
    """Or the reason why there is none."""
    method: Any = getattr(layer, "scheme", None) or layer.quant_method
    if is_fp4(layer, method):
        return GemmtuneFp4LinearMethod.of(layer, method)
    if type(method).__name__ == W4A8:
        return GemmtuneLinearKernel(method, "fp8")
    if getattr(method, "kernel", None) is None:
        return dequantised.replacement_for(layer, method)
    if type(method).__name__ not in METHODS:
        return f"it has no kernel for {type(method).__name__}"
    return GemmtuneLinearKernel.can_implement(method.kernel.config)[1] or GemmtuneLinearKernel(method)


class GemmtuneLinearKernel(Replacement[PackedLinear], MPLinearKernel):  # type: ignore[misc]
    is_gated = False  # whether it also applies the activation of an MLP

    def __init__(self, method: Any, activations: str | None = None) -> None:
        self._method, self.own = method, (own := method.kernel)
        self.config, self.w_q_name, self.w_s_name = own.config, own.w_q_name, own.w_s_name
        self.w_zp_name, self.w_gidx_name = own.w_zp_name, getattr(own, "w_gidx_name", None)
        self._activations = activations
        kind: Kind = "W4A8 linear layers" if activations else "linear layers"
        self.matchup = Matchup(kind, own.config.weight_type.size_bits, type(own).__name__)

    @classmethod
    def get_min_capability(cls) -> int:
        return -1  # Some family runs on every device.

    @classmethod
    def can_implement(cls, config: MPLinearLayerConfig) -> tuple[bool, str | None]:
        k, size = config.partition_weight_shape[0], config.group_size
        if (config.weight_type, config.zero_points) not in WEIGHT_TYPES:
            zeros = "with" if config.zero_points else "without"
            return False, f"it has no kernel for {config.weight_type} weights {zeros} zero points"
        if config.act_type not in (torch.float16, torch.bfloat16):
            return False, f"it has no kernel for {config.act_type} activations"
        if _has_act_order(config) and k != config.full_weight_shape[0]:
            return False, "an act-order layer that is split along K has uneven groups"
        if k % size:
            return False, f"K={k} is not a multiple of group size {size}"
        return True, None

    def install(self, chosen: object) -> None:
        self._method.kernel = chosen

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y: Tensor = self.packed[0](x)
        return y if bias is None else y + bias

    def _pack(self, layer: nn.Module) -> dict[str, PackedLinear]:
        config = self.config
        # vLLM has already repacked AWQ, so all formats differ from compressed-tensors' by a transposition at most.
        words, scales = (_outputs_first(getattr(layer, name)) for name in (self.w_q_name, self.w_s_name))
        zeros = _outputs_first(getattr(layer, self.w_zp_name)) if config.zero_points else None
        g_idx = getattr(layer, self.w_gidx_name or "").data if _has_act_order(config) else None
        shape = torch.tensor(config.partition_weight_shape[::-1], device="cpu")
        codes = decode_compressed(words, scales, zeros, g_idx, shape, self.matchup.bits)
        if self.is_gated:
            return {self.w_q_name: GatedLinear.of(codes, config.act_type)}
        packed = linear_for(*pack_codes(codes, config.out_type if self._activations else config.act_type))
        if notice := packed.ask_for(self._activations):
            self.note = f"In some layers {notice}."
        return {self.w_q_name: packed}

    def _sources(self, layer: nn.Module) -> list[str]:
        return [name for name in (self.w_s_name, self.w_zp_name, self.w_gidx_name) if name and hasattr(layer, name)]


def _has_act_order(config: MPLinearLayerConfig) -> bool:
    return getattr(config, "has_g_idx", False)  # Later releases dropped act-order.


def _outputs_first(parameter: Any) -> Tensor:
    data: Tensor = parameter.data
    return data.T if parameter.output_dim else data
