"""Chooses among the schedules of Machete, vLLM's int4 kernel for Hopper.

gemmtune tune --kernel examples/kernels/machete.py:machete --preset llama-3.1-8b --m 1-512 -o table.json
"""

import torch
from vllm import _custom_ops as ops
from vllm.scalar_type import scalar_types

from gemmtune.kernels import tunable

INT4, GROUP = scalar_types.uint4b8, 128


def inputs(m, n, k, device):
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device=device)
    scales = torch.rand(n, k // GROUP, device=device).div(100).half()
    return torch.randn(m, k, device=device).half(), codes, scales


def repack(x, codes, scales):
    words = (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)
    return x, ops.machete_prepack_B(words.T, x.dtype, INT4, scales.dtype), scales.T.contiguous()


@tunable(
    # None is Machete's own rule.
    space={"schedule": [None, *ops.machete_supported_schedules(torch.half, INT4, torch.half)]},
    inputs=inputs,
    reference=lambda x, codes, scales: x.float() @ ((codes.float() - 8) * scales.repeat_interleave(GROUP, 1)).T,
    repack=repack,
    sizes=lambda x, w, scales: (x.shape[0], scales.shape[1], x.shape[1]),
    default=lambda m, n, k: {"schedule": None},  # As a function, it also keeps the M that are not tuned.
    fields={"bits": 4},  # for the GB/s in reports
)
def machete(x, w, scales, *, schedule):
    return ops.machete_mm(x, w, INT4, b_group_scales=scales, b_group_size=GROUP, schedule=schedule)
