import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class TorchPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # Inductor would spend minutes in the C++ compiler.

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
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]
