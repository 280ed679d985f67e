"""The models that the benchmark serves, and the kernels that it serves them with."""

from dataclasses import dataclass, replace
from enum import StrEnum

ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
HEAD_SIZE = 128


class Kernel(StrEnum):
    DEFAULT = "default"
    MARLIN = "marlin"
    GEMMTUNE = "gemmtune"


@dataclass(frozen=True)
class Case:
    """By default, a GPTQ model of Llama-3-8B's shape."""

    kernels: tuple[Kernel, ...] = (Kernel.DEFAULT, Kernel.GEMMTUNE)
    is_forced: bool = False  # If not, the plug-in must take the layers by its own choice.
    is_recorded: bool = False
    method: str = "gptq"
    bits: int = 4
    has_act_order: bool = False
    dtype: str = "float16"
    layers: int = 32
    hidden: int = 4096
    intermediate: int = 14336  # of each expert, if there are any
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    experts: int = 0
    top_k: int = 0

    def config(self) -> dict[str, object]:
        """Its config.json. Where there are experts, only they are quantised, so that only their kernels differ."""
        quantization = {"quant_method": self.method, "bits": self.bits, "group_size": 128}
        # With no tensors to look at, vLLM goes by these lists.
        if self.method == "gptq":
            quantised = MLP if self.experts else ATTENTION + MLP
            quantization |= {"sym": True, "desc_act": self.has_act_order, "modules_in_block_to_quantize": quantised}
        else:
            dense = ["mlp.gate", *ATTENTION] if self.experts else []
            quantization |= {"zero_point": True, "modules_to_not_convert": ["lm_head", *dense]}
        experts = {"num_experts": self.experts, "num_experts_per_tok": self.top_k, "norm_topk_prob": True}
        return {
            "architectures": ["Qwen3MoeForCausalLM" if self.experts else "LlamaForCausalLM"],
            "model_type": "qwen3_moe" if self.experts else "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": HEAD_SIZE,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 8192,
            "tie_word_embeddings": False,
            "quantization_config": quantization,
            **(experts | {"moe_intermediate_size": self.intermediate} if self.experts else {}),
        }

    def kv_bytes(self, tokens: int) -> int:
        return tokens * self.layers * self.kv_heads * HEAD_SIZE * 2 * 2

    def tiny(self) -> "Case":
        """For trying the benchmark itself on a CPU."""
        sizes = replace(self, layers=1, hidden=256, intermediate=256, heads=2, kv_heads=1, vocabulary=512)
        return replace(sizes, experts=min(self.experts, 4), top_k=min(self.top_k, 2), is_forced=True)


@dataclass(frozen=True)
class Load:
    batches: tuple[int, ...] = (1, 16, 64)
    short_prompt: int = 32  # before decoding
    steps: int = 128
    long_prompt: int = 1024
    prefills: tuple[int, ...] = (1, 8)  # how many long prompts are sent at once


_AWQ = Case(method="awq", dtype="bfloat16")
CASES = {
    "llama-3-8b": Case(tuple(Kernel)),
    "awq-bf16": _AWQ,
    "act-order": Case(has_act_order=True, is_recorded=True),
    "int8": Case(bits=8),
    "qwen3-30b-a3b": Case(
        layers=48, hidden=2048, intermediate=768, kv_heads=4, vocabulary=151936, experts=128, top_k=8
    ),
    "mixtral-8x7b": replace(_AWQ, layers=12, vocabulary=32000, experts=8, top_k=2),  # of 32, to fit beside others
}
TINY_LOAD = Load(batches=(1, 2), short_prompt=4, steps=4, long_prompt=16, prefills=(2,))
