import contextlib
from importlib import import_module

import torch
from vllm import _custom_ops as ops
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear import MarlinMxFp4LinearKernel, MarlinNvFp4LinearKernel
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsInt4
from vllm.model_executor.layers.fused_moe.experts.cutlass_moe import CutlassExpertsW4A8Fp8
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import FP4_DTYPE
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.sample.ops import topk_topp_sampler as sampler
from vllm.v1.worker.cpu_worker import CPUWorker

from torch_platform import attention
from torch_platform.linear import TorchLinearKernel


def topk_softmax(weights, ids, _, logits, renormalize=False, *__, **___):
    weights[:], ids[:] = logits.float().softmax(1).topk(ids.shape[1])
    if renormalize:
        weights /= weights.sum(1, keepdim=True)


class TorchWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.compute_slot_mapping_kernel_impl = attention.map_slots
        cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        cpu_attn.ops.cpu_attn_reshape_and_cache = attention.write_cache
        cpu_attn.ops.cpu_attention_with_kv_cache = attention.attend
        # VLLM_BATCH_INVARIANT replaces torch's operations with Triton kernels, and asks attention to take part.
        cpu_attn.CPUAttentionBackend.supports_batch_invariance = staticmethod(lambda: True)
        for folder in ("layers", "determinism"):
            with contextlib.suppress(ImportError):
                import_module(f"vllm.model_executor.{folder}.batch_invariant").init_batch_invariance = lambda: None
        ops.topk_softmax = topk_softmax
        FixFunctionalizationPass.__call__ = lambda self, graph: None  # It looks for C++ operations.
        linear._POSSIBLE_KERNELS[PlatformEnum.CPU] = [TorchLinearKernel]
        # A model is built only if vLLM has kernels for it, so the CPU claims the formats that Marlin has.
        types = [scalar_types.uint4, scalar_types.uint4b8, scalar_types.uint8b128]
        marlin_utils.query_marlin_supported_quant_types = lambda *_, **__: types
        AutoAWQConfig.get_min_capability = staticmethod(lambda: -1)
        for experts in (CPUExpertsInt4, CutlassExpertsW4A8Fp8):
            experts.is_supported_config = staticmethod(lambda *_, **__: (True, None))
        # Likewise for FP4 experts, which then have Marlin's padding.
        MarlinExperts.is_supported_config = staticmethod(
            lambda _, moe, weights, *__: (weights.dtype == FP4_DTYPE, None)
        )
        # And for FP4 and W4A8 linear layers, whose kernels here are never run.
        MarlinMxFp4LinearKernel.is_supported = MarlinNvFp4LinearKernel.is_supported = lambda *_: (True, None)
        linear._POSSIBLE_MXFP4_KERNELS[PlatformEnum.CPU] = [MarlinMxFp4LinearKernel]
        linear._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [MarlinNvFp4LinearKernel]
        CompressedTensorsConfig._is_fp8_w4a8_sm90 = staticmethod(CompressedTensorsConfig._is_fp8_w4a8)
        if hasattr(sampler, "compiled_random_sample"):
            sampler.compiled_random_sample = torch._dynamo.eval_frame.innermost_fn(sampler.compiled_random_sample)
        else:
            from torch_platform import runner

            runner.install()
        super().__init__(*args, **kwargs)
