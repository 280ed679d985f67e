"""A source's text, from a file, a model folder or the Hugging Face hub."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.models import hub
from gemmtune.kernels.models.quantization.config import SECTIONS, SIDE_FILES

MAX_BYTES = 256 << 20
MAX_LINES = 1_000_000


@dataclass(frozen=True)
class Document:
    name: str
    text: str
    folder: Path | None = None  # of a model, where its other config files lie

    def error(self, cause: object, line: int | None = None) -> InputError:
        return InputError(f"{self.name}, line {line}: {cause}" if line else f"{self.name}: {cause}")

    def warn(self, cause: str, lines: Sequence[int] = ()) -> None:
        """One warning however many lines it is about."""
        more = f" and {len(lines) - 1} more" if len(lines) > 1 else ""
        place = f", line {lines[0]}{more}" if lines else ""
        warnings.warn(f"{self.name}{place}: {cause}", stacklevel=2)


def load(source: str | os.PathLike[str]) -> Document:
    name, path = os.fspath(source), Path(source)
    too_large = InputError(f"{name} is past the limit of {MAX_BYTES >> 20} MiB and {MAX_LINES:,} lines; split it")
    try:
        if name.startswith("~"):
            path = Path(os.path.expanduser(name))  # noqa: PTH111  # Path's own raises for an unknown user.
        if path.is_dir():
            path /= "config.json"
            name = str(path)
        elif hub.is_hub_id(source):
            path = _download_config(name)
        if path.stat().st_size > MAX_BYTES:
            raise too_large
        # All that is read is ASCII, so a stray byte in a title or in other output of a log does no harm.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_BYTES + 1)  # A pipe has no size.
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}; name a file, a model folder or a hub id") from None
    if len(text) > MAX_BYTES or text.count("\n") > MAX_LINES:
        raise too_large
    if not text or text.isspace():
        raise InputError(f"{name} is empty")
    return Document(name, text, path.parent if path.name == "config.json" else None)


def _download_config(model: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    with hub.one_line(f"{model} is not a file, and the hub gave no config.json (check the name and `hf auth login`)"):
        path = Path(hf_hub_download(model, "config.json"))
    if not any(name.encode() in path.read_bytes() for name in SECTIONS):
        for name in SIDE_FILES:
            try:
                unsure = f"{model}: the hub did not say whether it has a {name}"
                with hub.one_line(unsure), contextlib.suppress(errors.EntryNotFoundError):
                    hf_hub_download(model, name)
            except InputError as error:
                warnings.warn(str(error), stacklevel=2)
    return path
