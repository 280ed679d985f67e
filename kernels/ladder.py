"""The values of M that are tuned.

Time is a staircase in M, with a step wherever an M tile fills. The rungs are the tops of those steps up to 256, and
eight to an octave above. Below the smallest tile, 2 and 4 are for experts, where each row may bring new weights.
"""

import bisect

LADDER = (
    *(1, 2, 4, 8, 16, 24, 32),
    *range(48, 257, 16),
    *(eighths << shift for shift in range(5, 10) for eighths in range(9, 17)),
)
LARGEST_M = (1 << 31) - 1024  # Kernels number rows in 32 bits, padding included.


def rung_above(m: int) -> int:
    """The first rung at or above `m`; the top one for anything higher."""
    return LADDER[min(bisect.bisect_left(LADDER, m), len(LADDER) - 1)]


def rung_below(m: int) -> int:
    """The last rung under `m`, or 0."""
    index = bisect.bisect_left(LADDER, m)
    return LADDER[index - 1] if index else 0
