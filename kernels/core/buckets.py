"""The values of M that are tuned.

Time is a staircase in M, with a step wherever an M tile fills. The buckets are the tops of those steps up to 256, and
eight to an octave above. Below the smallest tile, 2 and 4 are for experts, where each row may bring new weights.
"""

import bisect

M_BUCKETS = (
    *(1, 2, 4, 8, 16, 24, 32),
    *range(48, 257, 16),
    *(eighths << shift for shift in range(5, 10) for eighths in range(9, 17)),
)
MAX_M = (1 << 31) - 1024  # Kernels number rows in 32 bits, padding included.


def bucket_above(m: int) -> int:
    """The first bucket at or above `m`; the top one for anything higher."""
    return M_BUCKETS[min(bisect.bisect_left(M_BUCKETS, m), len(M_BUCKETS) - 1)]


def bucket_below(m: int) -> int:
    """The last bucket under `m`, or 0."""
    index = bisect.bisect_left(M_BUCKETS, m)
    return M_BUCKETS[index - 1] if index else 0
