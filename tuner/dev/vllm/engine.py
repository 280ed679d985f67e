"""One vLLM engine, in the process that `remote` starts for it."""

import json
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import vllm
from torch import nn
from vllm.platforms import current_platform

from gemmtune.tuner.dev.vllm.cases import Case, Kernel, Load
from gemmtune.tuner.dev.vllm.weights import LOAD_FORMAT

SETTLING_STEPS, PROFILED_STEPS = 8, 4
BLOCK_SLACK = 128  # A request's last block of the KV cache is partly empty.


class Engine:
    def __init__(self, case: Case, kernel: Kernel, load: Load, folder: Path) -> None:
        self._case, self._load = case, load
        (folder / "config.json").write_text(json.dumps(case.config()))
        decoded = load.short_prompt + SETTLING_STEPS + load.steps
        prefilled = max(load.prefills) * (load.long_prompt + BLOCK_SLACK)
        self._llm = vllm.LLM(
            str(folder),
            load_format=LOAD_FORMAT,
            skip_tokenizer_init=True,
            dtype=case.dtype,
            max_model_len=max(decoded, load.long_prompt + 1),
            max_num_seqs=max(*load.batches, *load.prefills),
            max_num_batched_tokens=max(load.prefills) * load.long_prompt,
            enable_prefix_caching=False,
            # Fixed sizes, as the engines share the GPU.
            kv_cache_memory_bytes=case.kv_bytes(max(prefilled, max(load.batches) * (decoded + BLOCK_SLACK // 4))),
            gpu_memory_utilization=0.05,
            # Triton's attention needs none of vLLM's optional libraries.
            attention_backend="TRITON_ATTN" if current_platform.is_cuda() else None,
            kernel_config={
                "linear_backend": "marlin" if kernel == Kernel.MARLIN else "auto",
                "enable_flashinfer_autotune": False,
                "enable_cutedsl_warmup": False,
            },
        )
        self._cubins = _cubins()

    def kernels(self) -> list[str]:
        (names,) = self._llm.apply_model(_kernels)
        return sorted(names)

    def compiled(self) -> tuple[int, int]:
        """How many of our kernels were compiled during start-up, and how many since."""
        return self._cubins, _cubins() - self._cubins

    def warm_up(self) -> None:
        """vLLM compiles some Triton kernels at their first use."""
        self.outputs()
        for batch in self._load.prefills:
            self.prefill(batch)

    def decode(self, batch: int) -> float:
        """Tokens a second. The difference of two runs leaves out the prefill."""
        prompt, steps = self._load.short_prompt, self._load.steps
        short, long = (self._seconds(batch, prompt, SETTLING_STEPS + more) for more in (0, steps))
        return batch * steps / (long - short)

    def prefill(self, batch: int) -> float:
        """Tokens a second."""
        return batch * self._load.long_prompt / self._seconds(batch, self._load.long_prompt, 1)

    def profile(self, batch: int) -> Counter[str]:
        """Each GPU kernel's microseconds in a step of decoding."""
        times = Counter[str]()
        for sign, steps in ((-1, SETTLING_STEPS), (1, SETTLING_STEPS + PROFILED_STEPS)):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
                self._generate(batch, self._load.short_prompt, steps)
            times.update({each.key: sign * each.device_time_total / PROFILED_STEPS for each in trace.key_averages()})
        return times

    def outputs(self) -> list[list[tuple[int, float]]]:
        """Greedy tokens and their log-probabilities, for each request of each batch."""
        batches = (self._generate(each, self._load.short_prompt, SETTLING_STEPS, 0) for each in self._load.batches)
        return [
            [(token, step[token].logprob) for token, step in zip(each.token_ids, each.logprobs, strict=True)]
            for batch in batches
            for each in batch
        ]

    def _seconds(self, batch: int, prompt: int, steps: int) -> float:
        start = time.perf_counter()
        self._generate(batch, prompt, steps)
        return time.perf_counter() - start

    def _generate(self, batch: int, prompt: int, steps: int, logprobs: int | None = None) -> list[Any]:
        tokens = [each * 7919 % self._case.vocabulary for each in range(batch * prompt)]
        prompts = [{"prompt_token_ids": tokens[each::batch]} for each in range(batch)]
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=steps, logprobs=logprobs, ignore_eos=True, detokenize=False
        )
        return [each.outputs[0] for each in self._llm.generate(prompts, sampling, use_tqdm=False)]


def _cubins() -> int:
    return len(list(Path(os.environ["GEMMTUNE_CACHE"]).glob("*.cubin")))


def _kernels(model: nn.Module) -> set[str]:
    methods = [getattr(layer, "quant_method", None) for layer in model.modules()]
    linear = {type(each.kernel).__name__ for each in methods if each and hasattr(each, "kernel")}
    return linear | {each.method_name for each in methods if each and hasattr(each, "moe")}
