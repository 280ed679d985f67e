"""The buckets of M, each named by its largest M, where it is tuned.

Time is a staircase in M, with a step wherever an M tile fills. The buckets are those steps up to 256, and eight to an
octave above. Below the smallest tile, 2 and 4 are for experts, where each row may bring new weights.
"""

import bisect

MAX_M = (1 << 31) - 1024  # Kernels number rows in 32 bits, padding included.
MAX_TOKENS = 8192  # in the largest batch that is tuned by default

ALL_BUCKETS = (
    *(1, 2, 4, 8, 16, 24, 32),
    *range(48, 257, 16),
    *(min(eighths << shift, MAX_M) for shift in range(5, 28) for eighths in range(9, 17)),
)


def bucket_above(m: int) -> int:
    """The first bucket at or above `m`."""
    return ALL_BUCKETS[bisect.bisect_left(ALL_BUCKETS, min(m, MAX_M))]


def bucket_below(m: int) -> int:
    """The last bucket under `m`, or 0."""
    index = bisect.bisect_left(ALL_BUCKETS, m)
    return ALL_BUCKETS[index - 1] if index else 0


def buckets_to(m: int) -> tuple[int, ...]:
    """Those that cover 1 to `m`."""
    return ALL_BUCKETS[: bisect.bisect_left(ALL_BUCKETS, m) + 1]


M_BUCKETS = buckets_to(MAX_TOKENS)  # A key's own `buckets` go further where a token makes several rows.
