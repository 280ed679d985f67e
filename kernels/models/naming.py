"""Errors that say which of a model's hundreds of layers they are about."""

from collections.abc import Iterator
from contextlib import contextmanager

from gemmtune.kernels.core.errors import InputError


@contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
