"""Small configs in which no two sizes coincide, so that a wrong formula shows."""

DENSE = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 4,
    "vocab_size": 1280,
    "pad_token_id": 0,
    "torch_dtype": "bfloat16",
}
WIDE_HEADS = DENSE | {"head_dim": 256}
MIXTRAL = DENSE | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_MOE = DENSE | {
    "model_type": "qwen2_moe",
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 384,
    "shared_expert_intermediate_size": 896,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [3],
}
DEEPSEEK = DENSE | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 8,
    "q_lora_rank": 768,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 32,
    "v_head_dim": 192,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}


def compressed(ignore=("lm_head",), activations=None, **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True} | weights
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": list(ignore)}


def quantized(settings, config=DENSE):
    return config | {"quantization_config": settings}
