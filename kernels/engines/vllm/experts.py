"""Routed experts. vLLM does the routing, the shared experts and the reduction between ranks."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from gemmtune.kernels.engines.vllm.fp4_stack import FP4_METHODS, GPT_OSS, Fp4Stack
from gemmtune.kernels.engines.vllm.loaded_stack import COMPRESSED, METHODS, W4A8, LoadedStack, has_act_order
from gemmtune.kernels.engines.vllm.policy import Kind, Matchup
from gemmtune.kernels.engines.vllm.replacement import Replacement
from gemmtune.kernels.models.experts import Gate, StackedLinear, routed_experts
from gemmtune.kernels.ops.moe.layer import roles

STACKS = ("w13_", "w2_")  # gate and up, then down
GATES = {"silu": Gate("silu"), "swigluoai": Gate("swigluoai", interleaved=True)}  # by vLLM's names


def replacement_for(layer: RoutedExperts) -> "GemmtuneMoEMethod | str":
    """Or the reason why there is none."""
    name = type(layer.quant_method).__name__
    if name not in (*METHODS, *FP4_METHODS):
        return f"it has no kernel for {name}"
    if lacking := _lacking(layer):
        return f"it has no kernel for experts with {lacking}"
    # vLLM's loader goes by the name of the method's class, also when it reloads weights.
    namesake: type[GemmtuneMoEMethod] = type(name, (GemmtuneMoEMethod,), {"__module__": __name__})
    return namesake(layer)


def _lacking(layer: RoutedExperts) -> str | None:
    own, moe, parallel = layer.quant_method, layer.moe_config, layer.moe_config.moe_parallel_config
    name = type(own).__name__
    bits = 4 if name in FP4_METHODS else own.num_bits if name in COMPRESSED else own.quant_config.weight_bits
    features = {
        f"{bits}-bit weights": bits != 4,
        "8-bit activations": getattr(own, "input_dtype", None) or getattr(own, "marlin_input_dtype", None),
        f"the activation {layer.activation.value}": layer.activation.value not in GATES,
        "a clamped activation": layer.swiglu_limit is not None or moe.swiglu_limit is not None,
        "biases": moe.has_bias and name != GPT_OSS,
        "router weights on the input": layer.apply_router_weight_on_input,
        "LoRA": moe.is_lora_enabled,
        "tokens from other ranks": parallel.dp_size > 1 or parallel.pcp_size > 1 or parallel.use_all2all_kernels,
        "load balancing": parallel.enable_eplb,
    }
    return next((feature for feature, is_used in features.items() if is_used), None)


def _kind(layer: RoutedExperts) -> Kind:
    if type(layer.quant_method).__name__ in FP4_METHODS:
        return "FP4 experts"
    if has_act_order(layer.quant_method):
        return "act-order experts"
    return "experts" if layer.expert_map is None else "parallel experts"


class GemmtuneMoEMethod(Replacement[StackedLinear], FusedMoEMethodBase):  # type: ignore[misc]
    method_name = "GemmtuneMoEMethod"
    skip_forward_padding = True  # Our weights have none.

    def __init__(self, layer: RoutedExperts) -> None:
        FusedMoEMethodBase.__init__(self, layer.moe_config)
        self._layer, self.own = layer, layer.quant_method
        self.matchup = Matchup(_kind(layer), 4, (getattr(self.own, "experts_cls", None) or type(self.own)).__name__)
        self._is_fp4 = self.matchup.kind == "FP4 experts"
        if self._is_fp4 and type(self.own).__name__ != GPT_OSS:
            self.note = "gemmtune runs FP4 experts weight-only, even where the checkpoint asks for FP4 activations."

    def install(self, chosen: object) -> None:
        self._layer.quant_method = chosen

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        self.own.create_weights(*args, **kwargs)

    def uses_weight_scale_2_pattern(self) -> bool:
        """The loader asks again when it reloads."""
        return bool(self.own.uses_weight_scale_2_pattern())

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's modular kernels need one."""

    def apply(self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: object) -> Tensor:
        up, down = self.packed
        return routed_experts(x, up, down, topk_weights, topk_ids, *GATES[layer.activation.value], layer.expert_map)

    def _pack(self, layer: RoutedExperts) -> dict[str, StackedLinear]:
        stacks = [(Fp4Stack if self._is_fp4 else LoadedStack)(layer, self.own, prefix) for prefix in STACKS]
        packed = {each.name: each.pack(self.moe.in_dtype) for each in stacks}
        up, down = packed.values()
        up.role, down.role = roles(up.weight, layer.top_k, *GATES[layer.activation.value], layer.expert_map)
        for each in packed.values():
            if notice := each.ask_for("fp8" if type(self.own).__name__ == W4A8 else None):
                self.note = f"In some layers {notice}."
        return packed

    def _sources(self, layer: nn.Module) -> list[str]:
        return [name for name, _ in layer.named_parameters(recurse=False) if name.startswith(STACKS)]
