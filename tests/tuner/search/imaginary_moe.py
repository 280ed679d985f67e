"""An imaginary Triton MoE kernel with vLLM's parameters. Its time is a formula, which the search cannot see."""

import functools
import math
import random

from gemmtune.kernels import tunable
from gemmtune.kernels.core.keys.tunable import TunableKey
from gemmtune.kernels.core.params import params_of
from gemmtune.kernels.core.problem import ceil_div

SPACE = {
    "block_m": [16, 32, 64, 128, 256],
    "block_n": [32, 64, 128, 256],
    "block_k": [64, 128, 256],
    "group_m": [1, 16, 32, 64],
    "warps": [4, 8],
    "stages": [2, 3, 4, 5],
}
MILLION = SPACE | {"unroll": list(range(1, 41)), "policy": list("abcdefghijklmn")}
MS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
SMS, SHARED_BYTES = 132, 227 << 10


def declare(name, space=SPACE, n=1536, k=2048, experts=128, top_k=8, valid=None):
    fields = {"experts": experts, "top_k": top_k}
    hooks = {"inputs": lambda m, n, k, device: (), "reference": lambda: None, "sizes": lambda: ()}
    tunable(name=name, space=space, fields=fields, valid=valid, **hooks)(lambda **params: None)
    return TunableKey.of(name, {"n": n, "k": k, **fields})


def time_us(problem, config):
    """None where the config needs too much shared memory."""
    return formula(problem.key, problem.m, **params_of(config))


def formula(key, m, block_m, block_n, block_k, group_m, warps, stages, unroll=24, policy="e"):
    shared = 2 * (block_m + block_n) * block_k * stages
    if shared > SHARED_BYTES:
        return None
    busy = key.experts * (1 - (1 - key.top_k / key.experts) ** m)
    m_blocks = busy * max(1, m * key.top_k / busy / block_m + 0.5)
    blocks, registers = m_blocks * ceil_div(key.n, block_n), 40 + block_m * block_n / (32 * warps)
    resident = max(1, min(SHARED_BYTES // shared, 2048 // (warps * min(registers, 255))))
    in_flight = min(blocks, resident * SMS) * block_n * block_k * 2 * (stages - 1)
    reads = busy + (m_blocks - busy) * (0.15 + 0.5 / group_m**0.5)
    memory = reads * key.n * key.k * 2 / 3e6 * math.hypot(1, 2.5e6 / in_flight)
    rate = (5.5e6 if block_m >= 64 else 2.5e6) / (1 + 16 / block_m + 24 / block_n + 8 / block_k + 0.6 / stages**2)
    rate *= min(1, (255 / registers) ** 3) * min(1, resident * warps / 8) ** 0.3
    arithmetic = math.ceil(blocks / SMS) * 2 * block_m * block_n * key.k / rate
    others = (1 + 0.05 * abs(math.log(unroll / 24))) * (1 if policy in "ej" else 1.06)
    return (6 + (memory**3 + arithmetic**3) ** (1 / 3)) * others * _luck(block_m, block_n, block_k, warps, stages)


@functools.cache
def _luck(*params):
    """What the compiler makes of a config, which no model predicts."""
    return random.Random(str(params)).lognormvariate(0, 0.02)
