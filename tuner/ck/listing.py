"""Tells which of rtp-llm's instances stands at each position of a ckProfiler's list."""

import collections
import functools
import warnings
from collections.abc import Sequence

from gemmtune.kernels.families.ck.instances import BY_ID, Instance

# CK's list of January 2025 has these four positions too, which repeat an earlier instance.
_REPEATS = {2: 0, 14: 6, 15: 6, 27: 26}
KNOWN_LISTS = (tuple(BY_ID.values()), tuple(BY_ID[_REPEATS.get(place, place)] for place in range(max(BY_ID) + 1)))


def identify(type_strings: Sequence[str]) -> list[Instance | None]:
    """Equal strings are told apart by their order. None is an instance that rtp-llm lacks, or that stays ambiguous."""
    pending = {text: iter(_alike(text, count)) for text, count in collections.Counter(type_strings).items()}
    found = [next(pending[text], None) for text in type_strings]
    if tuple(found) not in KNOWN_LISTS:
        warnings.warn(
            f"this ckProfiler's list of {len(found)} instances is not one that gemmtune knows; "
            f"{found.count(None)} are left out, and the rest matched to rtp-llm's by name and order",
            stacklevel=1,
        )
    return found


@functools.lru_cache(maxsize=256)
def _alike(type_string: str, count: int) -> Sequence[Instance]:
    """The instances that print this string, from a list in which it appears `count` times."""
    groups = ([each for each in known if each.type_string == type_string] for known in KNOWN_LISTS)
    return next((group for group in groups if len(group) == count), ())
