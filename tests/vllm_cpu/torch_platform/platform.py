import os

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class TorchPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # For small functions outside the model.

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # For x86, later releases need triton-cpu.

    @classmethod
    def import_kernels(cls):
        # Activations look these up when they are constructed, even those that never call them.
        torch.ops._C.silu_and_mul = torch.ops._C.gelu_and_mul = torch.ops._C.gelu_tanh_and_mul = None

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "torch_platform.worker.TorchWorker"
        compilation = vllm_config.compilation_config
        mode = compilation.mode
        may_fork = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "fork"
        super().check_and_update_config(vllm_config)
        if may_fork:  # The CPU platform insists on spawning, and each rank then imports vLLM anew.
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
            import torch_platform.worker  # noqa: F401
        # As on a GPU, graphs go through vLLM's own compiler and cache. But Inductor calls ATen, and writes no C++.
        compilation.mode, compilation.custom_ops, compilation.compile_sizes = mode, ["none"], []
        compilation.pass_config.fuse_norm_quant = compilation.pass_config.fuse_act_quant = False  # CUDA's only
        compilation.inductor_compile_config |= {"fallback_by_default": True, "selective_decompose": True}
