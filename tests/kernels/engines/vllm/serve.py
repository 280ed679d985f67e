"""Runs in vLLM's environment: serve.py JOBS.json starts an engine for each job, and writes what it did beside it.

One process serves them all, since importing vLLM takes longer than an engine does.
"""

import json
import logging
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import vllm
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers.quantization import auto_awq

PROMPTS = [list(range(3, 3 + length)) for length in (5, 17)]
OPTIONS = {"skip_tokenizer_init": True, "dtype": "float16", "enforce_eager": True, "kv_cache_memory_bytes": 2**22}
OPTIONS |= {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 32, "enable_prefix_caching": False}
OPTIONS |= {"gpu_memory_utilization": 0.1}


def inspect(model):
    """The class that each quantised layer's products go through."""
    kernels = {}
    for name, layer in model.named_modules():
        method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
        if hasattr(ours := getattr(layer, "quant_method", None), "matchup") and not hasattr(layer, "expert_map"):
            kernels[name] = type(ours).__name__
        elif hasattr(method, "kernel"):
            kernels[name] = type(method.kernel).__name__
        elif hasattr(layer, "expert_map") and method:
            kernels[name] = method.method_name
    return kernels


def activation_modules(model):
    return [type(each).__name__ for name, each in model.named_modules() if name.endswith(("act_fn", "act_fn.act"))][-1:]


def kinds_of_experts(model):
    methods = (getattr(layer, "quant_method", None) for layer in model.modules() if hasattr(layer, "expert_map"))
    return sorted({each.matchup.kind for each in methods if hasattr(each, "matchup")})


def awq_method(config, own=auto_awq.AutoAWQMarlinLinearMethod):
    """vLLM's choice on a GPU."""
    return auto_awq.AutoAWQLinearMethod(config) if vllm.envs.VLLM_BATCH_INVARIANT else own(config)


def serve(job):
    engine = vllm.LLM(job["model"], **OPTIONS | job["options"])
    try:
        if job["reload"]:
            engine.collective_rpc("reload_weights", kwargs={"weights_path": job["reload"]})
        sampling = vllm.SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True, detokenize=False)
        results = engine.generate([{"prompt_token_ids": each} for each in PROMPTS], sampling, use_tqdm=False)
        ranks, activations = engine.apply_model(inspect), engine.apply_model(activation_modules)
        kinds = engine.apply_model(kinds_of_experts)
    finally:
        engine.llm_engine.engine_core.shutdown()
    return {
        "kernels": ranks,
        "activations": activations,
        "experts": kinds[0],
        "cached_graphs": len(list(Path(vllm.envs.VLLM_CACHE_ROOT).rglob("computation_graph.py"))),
        "tokens": [[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in results],
        "logprobs": [[only.logprob for (only,) in map(dict.values, each.outputs[0].logprobs)] for each in results],
    }


if __name__ == "__main__":
    path, lines = Path(sys.argv[1]), []
    logging.getLogger("vllm.gemmtune").addFilter(lambda record: lines.append(record.getMessage()) or True)
    jobs = json.loads(path.read_text())
    configs = (json.loads(Path(job["model"], "config.json").read_text()) for job in jobs.values())
    for name in {each["architectures"][0] for each in configs}:  # Or vLLM starts a process to inspect each.
        vllm.ModelRegistry.register_model(name, vllm.ModelRegistry.models[name].load_model_cls())
    auto_awq.AutoAWQMarlinLinearMethod, outcomes = awq_method, {}
    for name, job in jobs.items():
        lines.clear()
        with mock.patch.dict(os.environ, job["variables"]):
            try:
                outcomes[name] = serve(job) | {"log": list(lines)}
            except Exception:  # The other jobs' tests still say something.
                outcomes[name] = {"error": traceback.format_exc()}
        cleanup_dist_env_and_memory()
        torch.compiler.reset()
        path.with_name("outcomes.json").write_text(json.dumps(outcomes))
