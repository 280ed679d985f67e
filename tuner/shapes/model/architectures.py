"""The linear layers of each architecture's decoder blocks, under the names that its checkpoints use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.grouped import MAX_EXPERTS
from gemmtune.tuner.shapes.model.settings import Settings

MAX_BLOCKS = 512


@dataclass(frozen=True)
class Linear:
    name: str  # Within its block; `*` stands for a routed expert's number.
    n: int
    k: int
    split: Literal["n", "k"] | None = None  # The side that tensor parallelism divides.
    fused_as: str | None = None
    heads: int | None = None  # A split must not cut one.
    shared_heads: bool = False  # Ranks that outnumber these heads each hold a copy of one.
    experts: int = 0
    top_k: int = 0


Block = tuple[Linear, ...]


def blocks(config: Settings) -> list[Block]:
    kind = config.get("model_type", str)
    if kind not in ARCHITECTURES:
        raise InputError(
            f"the layers of model_type {kind!r} are not known; list them in a table of N and K "
            f"(known: {', '.join(ARCHITECTURES)})"
        )
    if config.values.get("per_layer_config"):
        raise InputError("per_layer_config lets the blocks differ in size; list the layers in a table of N and K")
    attention, feed_forward = ARCHITECTURES[kind]
    count = config.size("num_hidden_layers", high=MAX_BLOCKS)
    return [(*attention(config), *feed_forward(config, index)) for index in range(count)]


def _attention(config: Settings) -> Block:
    hidden, heads, kind = config.size("hidden_size"), config.size("num_attention_heads"), config.get("model_type", str)
    # Where a config is silent, the other architectures take the size of one particular model, not a formula.
    plain = kind in ("llama", "phi3", "granite") or "num_key_value_heads" in config.values
    kv_heads = config.size("num_key_value_heads", heads if plain else None)
    derived = kind not in ("qwen3", "gemma", "gemma2", "gemma3_text") and hidden % heads == 0
    width = config.size("head_dim", hidden // heads if derived else None)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"a divisor of the {heads} attention heads")
    qkv = "self_attn.qkv_proj"
    return (
        Linear("self_attn.q_proj", heads * width, hidden, "n", qkv, heads),
        Linear("self_attn.k_proj", kv_heads * width, hidden, "n", qkv, kv_heads, shared_heads=True),
        Linear("self_attn.v_proj", kv_heads * width, hidden, "n", qkv, kv_heads, shared_heads=True),
        Linear("self_attn.o_proj", hidden, heads * width, "k", heads=heads),
    )


def _latent_attention(config: Settings) -> Block:
    hidden, heads, kv_rank = map(config.size, ("hidden_size", "num_attention_heads", "kv_lora_rank"))
    nope, rope, value = map(config.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    query: Block
    if config.values.get("q_lora_rank", 0) is None:
        fused, query = None, (Linear("self_attn.q_proj", heads * (nope + rope), hidden, "n", heads=heads),)
    else:
        fused, q_rank = "self_attn.fused_qkv_a_proj", config.size("q_lora_rank")
        query = (
            Linear("self_attn.q_a_proj", q_rank, hidden, fused_as=fused),
            Linear("self_attn.q_b_proj", heads * (nope + rope), q_rank, "n", heads=heads),
        )
    return (
        *query,
        Linear("self_attn.kv_a_proj_with_mqa", kv_rank + rope, hidden, fused_as=fused),
        Linear("self_attn.kv_b_proj", heads * (nope + value), kv_rank, "n", heads=heads),
        Linear("self_attn.o_proj", hidden, heads * value, "k", heads=heads),
    )


def _gated(config: Settings, path: str, width: int, names: str = "gate_proj up_proj down_proj") -> Block:
    hidden, (gate, up, down) = config.size("hidden_size"), names.split()
    return (
        Linear(f"{path}.{gate}", width, hidden, "n", f"{path}.gate_up_proj"),
        Linear(f"{path}.{up}", width, hidden, "n", f"{path}.gate_up_proj"),
        Linear(f"{path}.{down}", hidden, width, "k"),
    )


def _routed(config: Settings, expert: Block) -> Block:
    experts = config.size(config.spelling("num_experts", "num_local_experts", "n_routed_experts"), high=MAX_EXPERTS)
    top_k = config.size("num_experts_per_tok", high=experts)
    return tuple(replace(each, experts=experts, top_k=top_k) for each in expert)


def _dense(config: Settings, index: int) -> Block:
    return _gated(config, "mlp", config.size("intermediate_size"))


def _mixtral(config: Settings, index: int) -> Block:
    return _routed(config, _gated(config, "block_sparse_moe.experts.*", config.size("intermediate_size"), "w1 w3 w2"))


def _qwen_moe(config: Settings, index: int) -> Block:
    if index in config.items("mlp_only_layers", int) or (index + 1) % config.size("decoder_sparse_step", 1):
        return _dense(config, index)
    routed = _routed(config, _gated(config, "mlp.experts.*", config.size("moe_intermediate_size")))
    if config.get("model_type", str) == "qwen3_moe":
        return routed
    return *routed, *_gated(config, "mlp.shared_expert", config.size("shared_expert_intermediate_size"))


def _deepseek(config: Settings, index: int) -> Block:
    if config.size("moe_layer_freq", 1) != 1:
        raise config.error("moe_layer_freq", "1, since implementations disagree on any other")
    if index < config.size("first_k_dense_replace", low=0):
        return _dense(config, index)
    width, shared = config.size("moe_intermediate_size"), config.size("n_shared_experts", low=0)
    routed = _routed(config, _gated(config, "mlp.experts.*", width))
    return (*routed, *_gated(config, "mlp.shared_experts", shared * width)) if shared else routed


def _stored_fused(block: Block) -> Block:
    """The parts stay apart here because each is sharded on its own; their one name joins them later."""
    return tuple(replace(each, name=each.fused_as or each.name) for each in block)


ARCHITECTURES: Mapping[str, tuple[Callable[[Settings], Block], Callable[[Settings, int], Block]]] = {
    **dict.fromkeys(
        ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "granite"), (_attention, _dense)
    ),
    "phi3": (lambda config: _stored_fused(_attention(config)), lambda config, i: _stored_fused(_dense(config, i))),
    "mixtral": (_attention, _mixtral),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe"), (_attention, _qwen_moe)),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2"), (_latent_attention, _deepseek)),
}
