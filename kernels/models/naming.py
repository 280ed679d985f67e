"""Errors that say which of a model's hundreds of layers they are about."""

from contextlib import AbstractContextManager

from gemmtune.kernels.core.validation import inside


def naming(place: str) -> AbstractContextManager[None]:
    return inside(f"{place}: ")
