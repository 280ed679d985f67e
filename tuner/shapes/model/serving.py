"""How vLLM and SGLang fuse and shard a block's layers, as far as the layers' names tell."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gemmtune.tuner.shapes.model.linear import Linear, Split

_SELF = r"(self_attn(\.\d+)?|self_attention|attn(\.attention)?|attention(\.self)?|mixer)"
_CROSS = r"(encoder_attn|cross_attn|cross_attention|crossattention\.self)"
_ATTENTION = rf"({_SELF}|{_CROSS})"
_MLP = r"((mlp|mlps\.\d+|feed_forward|ffn|mixer|shared_mlp|block_sparse_moe)\.)?(shared_experts?\.)?"
_QUERY = re.compile(rf"{_ATTENTION}\.(q_proj|query|q_b_proj|kv_b_proj)")
_KEY_OR_VALUE = re.compile(rf"{_ATTENTION}\.(k_proj|v_proj|key|value)")
_JOINED_QKV = re.compile(rf"{_SELF}\.(qkv_proj|query_key_value|c_attn|Wqkv)")
_OUTPUT = re.compile(rf"{_ATTENTION}\.(o_proj|out_proj|dense|c_proj|Wo)|(cross)?attention\.output\.dense")
_SPLITS: Mapping[Split, re.Pattern[str]] = {
    "n": re.compile(
        rf"{_MLP}(gate_proj|up_proj|gate_up_proj|w1|w3|fc1|c_fc|fc_in|dense_h_to_4h|input_linear)"
        r"|intermediate\.dense|linear_attn\.in_proj_(qkvz|qkv|z|ba|b|a)"
    ),
    "k": re.compile(
        rf"{_MLP}(down_proj|w2|fc2|c_proj|fc_out|dense_4h_to_h|output_linear)|output\.dense|linear_attn\.out_proj"
    ),
    "none": re.compile(rf"{_SELF}\.(q_a_proj|kv_a_proj_with_mqa|indexer\.wq_b)|per_layer_(input_gate|projection)"),
}
# Where a set of layers is, their names, and their name as one.
_FUSIONS = (
    (_SELF, ("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    (_SELF, ("query", "key", "value"), "qkv_proj"),
    (_SELF, ("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
    (_CROSS, ("k_proj", "v_proj"), "kv_proj"),
    (".*", ("gate_proj", "up_proj"), "gate_up_proj"),
    (".*", ("w1", "w3"), "gate_up_proj"),
    ("linear_attn", ("in_proj_qkv", "in_proj_z"), "in_proj_qkvz"),
    ("linear_attn", ("in_proj_b", "in_proj_a"), "in_proj_ba"),
)
_PLAN_STYLES: Mapping[str, Split] = {"colwise": "n", "rowwise": "k"}  # The others are transformers' own devices.


def served(layers: Mapping[str, Linear], parent: Any, styles: Mapping[str, str], fused: bool) -> list[Linear]:
    """`layers` are the children of `parent`, and `styles` their part of the model's own plan, by name in the block."""
    layers = dict(layers)
    if fused and getattr(parent, "use_alternative_attention", False):
        # Gemma 4 takes its keys for values. A server loads that weight twice.
        layers |= {name.replace("k_proj", "v_proj"): each for name, each in layers.items() if name.endswith("k_proj")}
    fusions = _fusions(layers) if fused else {}
    inputs = Counter(each.k for each in layers.values())
    found = []
    for name, layer in layers.items():
        parts = _by_name(name, layer, layers, parent)
        is_unsettled = inputs[layer.k] > 1 if parts is None else _lacks_its_partners(name, layers)
        for part in parts or [replace(layer, split=_PLAN_STYLES.get(styles.get(name, "")))]:
            may_fuse = fused and is_unsettled and name not in fusions
            found.append(replace(part, fused_as=fusions.get(name), may_fuse=may_fuse))
    return found


def _fusions(layers: Mapping[str, Linear]) -> dict[str, str]:
    path, found = next(iter(layers)).rpartition(".")[0], dict[str, str]()
    for place, leaves, fused_leaf in _FUSIONS:
        names = [f"{path}.{leaf}".lstrip(".") for leaf in leaves]
        if re.fullmatch(place, path) and layers.keys() >= set(names) and len({layers[each].k for each in names}) == 1:
            found |= dict.fromkeys(names, f"{layers[names[0]].name.rpartition('.')[0]}.{fused_leaf}".lstrip("."))
    return found


def _lacks_its_partners(name: str, layers: Mapping[str, Linear]) -> bool:
    """A block that borrows another's keys has a query alone, but a server may still compute all three."""
    is_latent = any(each.endswith("kv_b_proj") for each in layers)
    return bool(re.fullmatch(rf"{_SELF}\.[qkv]_proj", name)) and not is_latent


def _by_name(name: str, layer: Linear, layers: Mapping[str, Linear], parent: Any) -> list[Linear] | None:
    for split, pattern in _SPLITS.items():
        if pattern.fullmatch(name):
            return [replace(layer, split=split)]
    heads, head_size = _heads(parent)
    if _OUTPUT.fullmatch(name):
        return [replace(layer, split="k", heads=heads)]
    if _QUERY.fullmatch(name):
        return [replace(layer, split="n", heads=heads)]
    if _KEY_OR_VALUE.fullmatch(name):
        keys = layers.get(re.sub("value$", "key", name.replace("v_proj", "k_proj")), layer)  # Values may be narrower.
        return _key_or_value(layer, keys.n, head_size)
    if _JOINED_QKV.fullmatch(name):
        width = next((each.k for other, each in layers.items() if _OUTPUT.fullmatch(other)), layer.n)
        half, odd = divmod(layer.n - width, 2)
        if not odd and (part := _key_or_value(replace(layer, n=half), half, head_size)):
            return [replace(layer, n=width, split="n", heads=heads), *part, *part]
    return None


def _key_or_value(layer: Linear, keys_width: int, head_size: int | None) -> list[Linear] | None:
    if head_size is None or keys_width <= 0 or keys_width % head_size:
        return None
    return [replace(layer, split="n", heads=keys_width // head_size, shared_heads=True)]


def _heads(attention: Any) -> tuple[int | None, int | None]:
    """How many there are, and the size of one."""
    heads = _first(attention, "num_heads", "num_attention_heads", "n_heads")
    size = _first(attention, "head_dim", "attention_head_size", "head_size")
    return heads or _first(getattr(attention, "config", None), "num_attention_heads"), size


def _first(owner: object, *names: str) -> int | None:
    return next((value for name in names if type(value := getattr(owner, name, None)) is int), None)
