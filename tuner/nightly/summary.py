"""The file that tells a monitor how a nightly run went."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from gemmtune.db.connection import hide_passwords
from gemmtune.kernels.core.files import write_atomically
from gemmtune.reports import wording

EXIT_STATUSES = {"success": 0, "failure": 1, "regression": 3}


@dataclass
class Summary:
    status: str = "failure"
    run: str | None = None
    started_at: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    seconds: float = 0
    tuned: list[str] = field(default_factory=list)
    published: list[str] = field(default_factory=list)
    held_back: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)  # from the table file
    cells_left: int = 0  # for the next run
    regressions: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    failed_configs: list[str] = field(default_factory=list)
    fingerprint: str | None = None  # if it left nothing to do

    def write(self, path: Path) -> None:
        fields = dataclasses.asdict(self) | {"errors": list(map(hide_passwords, self.errors))}
        write_atomically(path, json.dumps(fields, indent=1).encode() + b"\n")

    @classmethod
    def read(cls, path: Path) -> "Summary | None":
        """None if the file is anything else."""
        with contextlib.suppress(OSError, ValueError):
            found = msgspec.json.decode(path.read_bytes(), type=dict) if path.is_file() else {}
            if found.keys() >= {"status", "started_at", "cells_left"}:
                return msgspec.convert(found, cls)
        return None


def record_refusal(path: Path, error: Exception) -> None:
    """For a job that could not be read, whose outputs are unchecked. So only a summary is replaced."""
    if Summary.read(path):
        with contextlib.suppress(OSError):
            Summary(errors=[wording.cause(error)]).write(path)
