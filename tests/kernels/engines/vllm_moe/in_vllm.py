"""Runs in vLLM's environment: its own loader reads the exported files, and Triton's interpreter runs its kernels."""

import json
import sys
from pathlib import Path

import torch
from vllm.platforms import current_platform

from gemmtune.kernels.core.keys.registry import make_key
from gemmtune.kernels.core.keys.vllm_moe import VLLM_DTYPES
from gemmtune.kernels.core.params import params_of
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.engines.vllm_moe.engine import fused_moe
from gemmtune.kernels.ops.tunable import loading
from gemmtune.tuner.measure.workloads import workload


def align(topk_ids, block, experts, *_, **__):
    slots = [torch.where(topk_ids.flatten() == expert)[0] for expert in range(experts)]
    padded = [torch.nn.functional.pad(each, (0, -len(each) % block), value=topk_ids.numel()) for each in slots]
    owners = [expert for expert, each in enumerate(padded) for _ in range(len(each) // block)]
    return torch.cat(padded).int(), torch.tensor(owners).int(), torch.tensor([len(owners) * block]).int()


def quantise(A, quant_dtype, block_shape, **_):
    if quant_dtype is None:
        return A, None
    groups = A.float().view(len(A), -1, block_shape[1]) if block_shape else A.float().view(1, 1, -1)
    scales = groups.abs().amax(2) / 448
    return (groups / scales[..., None]).view(A.shape).to(quant_dtype), scales if block_shape else scales[0]


def activate(activation, out, both):
    out.copy_(torch.nn.functional.silu(both.float().chunk(2, 1)[0]) * both.chunk(2, 1)[1])


# These steps are CUDA kernels.
fused_moe.moe_align_block_size, fused_moe.moe_kernel_quantize_input = align, quantise
fused_moe.apply_moe_activation, fused_moe.ops.moe_sum = activate, lambda parts, out: torch.sum(parts, 1, out=out)
current_platform.get_device_name = lambda *_: "NVIDIA H100 80GB HBM3"

loading.load("vllm-moe")
request, answer = json.loads(Path(sys.argv[1]).read_text()), {"loaded": [], "errors": [], "defaults": []}
for key in (make_key("vllm-moe", fields) for fields in request["exported"]):
    packing = 2 if key.weights == "int4" else 1
    shapes = (key.experts, 2 * key.n, key.k // packing), (key.experts, key.k, key.n // packing)
    arguments = (*shapes, key.top_k, VLLM_DTYPES[key.weights])
    answer["loaded"].append(
        [fused_moe.try_get_optimal_moe_config(*arguments, m, key.block_shape) for m in request["ms"]]
    )
for key in (make_key("vllm-moe", fields) for fields in request["run"]):
    default, own = catalog.kernels(key).default_for(Problem(key, 5)), workload(key, torch.device("cpu"), False)
    (case := own.case(5)).direct(default)(own.weights)
    answer["errors"].append(case.error())
    answer["defaults"].append(params_of(default))
Path(sys.argv[1]).write_text(json.dumps(answer))
