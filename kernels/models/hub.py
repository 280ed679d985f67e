"""The Hugging Face hub. Nothing here imports torch, and the hub's library loads only when it is needed."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gemmtune.kernels.core.errors import InputError

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".log", ".json", ".yaml", ".safetensors")


def is_hub_id(source: object) -> bool:
    """A mistyped path should not go to the network."""
    if not isinstance(source, str) or not _ID.fullmatch(source):
        return False
    return not (source.lower().endswith(_FILE_SUFFIXES) or Path(source).exists())


def is_transport_error(error: Exception) -> bool:
    """Whether a file could not be fetched or read."""
    return isinstance(error, OSError) or type(error).__module__.startswith(("http", "huggingface_hub", "safetensors"))


@contextmanager
def one_line(failure: str, applies: Callable[[Exception], bool] = lambda error: True) -> Iterator[None]:
    """Puts `failure` before the first line of an error, and any line that it introduces with a colon."""
    try:
        yield
    except Exception as error:  # What the hub raises depends on its release, and on that release's HTTP library.
        if isinstance(error, InputError) or not applies(error):
            raise
        cause = re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0] or type(error).__name__
        raise InputError(f"{failure}: {cause}") from None
