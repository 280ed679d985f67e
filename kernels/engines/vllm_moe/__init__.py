"""`--kernel vllm-moe`: the installed vLLM's Triton MoE kernel, declared as anyone's kernel is."""
