import os
import shlex
import signal
import sys

import pytest

from gemmtune.tuner.cli import main
from tests.tuner.ck import standin


@pytest.fixture
def gemmtune(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder. A failure must end with one line that names the cause."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        assert all(each.startswith("gemmtune: ") for each in printed.err.splitlines() if each)
        return printed

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts with it ignored.
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def rocm(tmp_path, monkeypatch):
    """A folder at the head of the PATH, with stand-ins for ckProfiler and rocminfo."""
    folder = tmp_path / "bin"
    folder.mkdir()
    commands = {
        "ckProfiler": f'exec {shlex.join([sys.executable, standin.__file__])} "$@"',
        "rocminfo": f"echo {shlex.quote(standin.ROCMINFO)}",
    }
    for name, command in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{command}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


@pytest.fixture
def imported(gemmtune, tmp_path):
    """Imports these pieces of a synthetic log, which follow rocminfo's output."""

    def imported(*pieces, status=0):
        (tmp_path / "sweep.log").write_text("".join([standin.ROCMINFO, *pieces]))
        return gemmtune("ck import sweep.log", status)

    return imported
