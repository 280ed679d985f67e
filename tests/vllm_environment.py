"""A real vLLM, in an environment of its own, since it pins other versions of our libraries.

The environment is made once, in the user's cache folder, and borrows torch and the rest from the one that runs pytest.
GEMMTUNE_TEST_VLLM names another release of vLLM.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from tests.samples import ROOT

VERSION = os.environ.get("GEMMTUNE_TEST_VLLM", "0.26.0")
PLATFORM = Path(__file__).with_name("vllm_cpu")
SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHINDUCTOR_VEC_ISA_OK": "1",  # Or Inductor compiles a probe for each instruction set.
}


@dataclass(frozen=True)
class VllmEnvironment:
    python: Path
    site: Path  # holds this checkout, installed, and the platform that needs no GPU
    home: Path

    def run(self, *arguments, **variables):
        """Runs Python with these arguments and further environment variables, and returns all that it printed."""
        folders = {"PYTHONPATH": self.site, "VLLM_CACHE_ROOT": self.home / "cache"}
        # Bytecode more than halves the time of importing vLLM.
        bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": self.python.parents[1] / "bytecode"}
        return _run(self.python, *arguments, cwd=self.home, variables=SETTINGS | folders | bytecode | variables)


@pytest.fixture(scope="session")
def vllm_environment(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("vLLM's wheels are for Linux")
    home, python = tmp_path_factory.mktemp("vllm"), _cached_environment()
    # Copies, as a build writes beside its sources.
    for name in ("kernels", "db", "reports", "tuner"):
        shutil.copytree(ROOT / name, home / "project" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, home / "project")
    shutil.copytree(PLATFORM, home / "platform")
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    _install(python, *offline, "--target", home / "site", home / "project", home / "platform")
    return VllmEnvironment(python, home / "site", home)


def _cached_environment():
    requirements, borrowed = PLATFORM / "requirements.txt", sysconfig.get_path("purelib")
    digest = hashlib.sha256(f"{requirements.read_text()} {borrowed} {sys.version} {torch.__version__}".encode())
    folder = Path.home() / ".cache" / "gemmtune-tests" / f"vllm-{VERSION}-{digest.hexdigest()[:12]}"
    python, finished = folder / "bin" / "python", folder / "finished"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not finished.exists():
            venv.create(folder, clear=True, symlinks=True)
            Path(sysconfig.get_path("purelib", "venv", {"base": folder}), "borrowed.pth").write_text(borrowed)
            _install(python, "-r", requirements, f"torch=={torch.__version__}")
            _install(python, "--no-deps", f"vllm=={VERSION}")
            finished.touch()
    return python


def _install(python, *arguments):
    _run(python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments, variables={"PYTHONPATH": ""})


def _run(*command, variables, cwd=None):
    variables = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        list(map(str, command)), env=variables, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == 0, done.stdout[-8000:]
    return done.stdout
