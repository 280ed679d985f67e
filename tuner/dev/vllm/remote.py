"""An engine in a process of its own, with empty caches of its own."""

import multiprocessing
import os
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from gemmtune.tuner.dev.vllm.cases import Case, Kernel, Load

CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "GEMMTUNE_CACHE")
SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}


class EngineError(Exception):
    """The engine has ended, or did not answer in time."""


class RemoteEngine:
    def __init__(self, case: Case, kernel: Kernel, load: Load, folder: Path, log: Path) -> None:
        """Returns at once. The first answer is the seconds that start-up took."""
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._log = log
        self._process = context.Process(target=_serve, args=(theirs, case, kernel, load, folder, log))
        self._process.start()
        theirs.close()

    def call(self, method: str, *arguments: int) -> Any:
        self.request(method, *arguments)
        return self.answer()

    def request(self, method: str, *arguments: int) -> None:
        with suppress(OSError):  # `answer` reports it.
            self._pipe.send((method, arguments))

    def answer(self, timeout: float = 60) -> Any:
        if not self._pipe.poll(max(timeout, 0)):
            raise EngineError(f"it did not answer in time; see {self._log}")
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            raise EngineError(f"it has ended; see {self._log}") from None

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, case: Case, kernel: Kernel, load: Load, folder: Path, log: Path) -> None:
    start = time.monotonic()
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.update(SETTINGS | {name: str(folder / name.lower()) for name in CACHES})
    os.environ["GEMMTUNE_DISABLE"] = str(int(kernel != Kernel.GEMMTUNE))
    os.environ["GEMMTUNE_FORCE"] = str(int(case.is_forced))
    os.environ["GEMMTUNE_RECORD"] = str(log.with_suffix(".csv")) if case.is_recorded else ""
    from gemmtune.tuner.dev.vllm.engine import Engine  # vLLM reads some of the variables as it is imported.

    (model := folder / "model").mkdir(parents=True)
    engine = Engine(case, kernel, load, model)
    pipe.send(time.monotonic() - start)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(engine, method)(*arguments))
