"""The host time that dispatch adds to a `@tunable` kernel's call: python -m gemmtune.tuner.dev.tunable.host_time"""

import statistics
import time
import timeit

import torch

from gemmtune.kernels.cuda.devices import find_device
from gemmtune.kernels.ops.tunable.decorator import tunable

ROUNDS, CALLS = 31, 5000


def nothing(x: torch.Tensor, w: torch.Tensor, *, BLOCK_M: int, BLOCK_N: int, kbatch: int) -> torch.Tensor:
    return x


def main() -> None:
    dispatched = tunable(
        space={"BLOCK_M": [16, 32], "BLOCK_N": [64, 128], "kbatch": [1, 2]},
        inputs=lambda m, n, k, device: (torch.randn(m, k, device=device), torch.randn(n, k, device=device)),
        reference=lambda x, w: x,
        sizes=lambda x, w: (x.shape[0], *w.shape),
    )(nothing)
    x, w = (torch.ones(rows, 64, device=find_device(None)) for rows in (16, 64))
    calls = (lambda: dispatched(x, w), lambda: nothing(x, w, BLOCK_M=16, BLOCK_N=64, kbatch=1))
    rounds = [
        [timeit.timeit(call, timer=time.thread_time, number=CALLS) / CALLS * 1e6 for call in calls]
        for _ in range(ROUNDS)
    ]
    print(f"dispatch adds {statistics.median(ours - direct for ours, direct in rounds):.2f} us on {x.device}")


if __name__ == "__main__":
    main()
