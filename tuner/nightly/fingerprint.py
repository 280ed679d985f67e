"""Tells without importing torch, which takes most of an idle run's time, that nothing can have gone stale."""

import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from gemmtune.db import store
from gemmtune.db.connection import Database
from gemmtune.kernels.core import problem
from gemmtune.kernels.models.quantization.config import SIDE_FILES
from gemmtune.tuner.nightly.job_file import Job
from gemmtune.tuner.shapes import plan
from gemmtune.tuner.shapes.document import load

_VARIABLES = ("CUDA", "NVIDIA", "HIP", "ROC", "TRITON", "LD_", "GEMMTUNE")
_SYSTEM_LIBRARIES = ("/etc/ld.so.cache", "/usr/local/cuda/lib64", f"{sys.prefix}/conda-meta")
_GPU_QUERIES = (["--list-gpus"], ["--query-gpu=driver_version", "--format=csv"])  # The list has MIG's partitions too.
_OTHER_GPUS = ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg")


def machine(job: Job) -> str | None:
    """A digest of what the job asks for, our own source, the installed libraries and the GPUs.

    None where that does not cover all that staleness depends on, or saves nothing since torch is loaded.
    """
    if "torch" in sys.modules or job.ray or (gpus := _gpus()) is None:
        return None
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    problems = list(_sources(job)) if job.names_a_model else sorted(str(cell.problem) for cell in job.cells)
    host = platform.node(), platform.machine(), sys.executable
    return _digest(problems, job.devices, gpus, variables, host, *_software())


def with_database(digest: str | None, database: Database) -> str | None:
    return digest and _digest(digest, store.version(database))


def _sources(job: Job) -> Iterator[object]:
    """All that the job's cells are made from."""
    yield job.requests
    for source in dict.fromkeys(source for request in job.requests for source in request.sources):
        document = load(source)
        side_files = [document.folder / name for name in SIDE_FILES] if document.folder else []
        yield document.text, [each.is_file() and each.read_bytes() for each in side_files]


def _gpus() -> list[bytes] | None:
    if not (program := shutil.which("nvidia-smi")):
        return None if any(Path(each).exists() for each in _OTHER_GPUS) else []
    try:
        return [
            subprocess.check_output([program, *query], stderr=subprocess.STDOUT, timeout=30) for query in _GPU_QUERIES
        ]
    except (OSError, subprocess.SubprocessError):
        return None


def _software() -> Iterator[object]:
    folders = Path(problem.__file__).parents[1], Path(plan.__file__).parent
    for path in sorted(path for folder in folders for path in folder.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            yield path.name, hashlib.sha256(path.read_bytes()).digest()
    for folder in sys.path:
        yield sorted(each.name for each in Path(folder).glob("*.dist-info"))
    torch = importlib.util.find_spec("torch")  # One that is built in place has no version in any folder's name.
    for path in (*map(Path, _SYSTEM_LIBRARIES), Path((torch and torch.origin) or "torch").with_name("version.py")):
        yield path.exists() and (path.resolve(), path.stat().st_mtime_ns)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
