"""Atomic file replacement."""

import contextlib
import os
import uuid
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, whole, even if this process is killed."""
    target = path.resolve()  # Keep a symbolic link, and replace what it points to.
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            _inherit_access(file.fileno(), target)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if temporary.exists():
            temporary.unlink()


def _inherit_access(descriptor: int, replaced: Path) -> None:
    """As far as this user and this file system allow."""
    with contextlib.suppress(OSError):
        old = replaced.stat()
        os.fchmod(descriptor, old.st_mode & 0o777)
        os.fchown(descriptor, -1, old.st_gid)
        os.fchown(descriptor, old.st_uid, -1)
