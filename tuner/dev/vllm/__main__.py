"""python -m gemmtune.tuner.dev.vllm [CASE]...

All engines start at the same moment, with empty caches, and are then timed one at a time in shuffled rounds.
"""

import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product, takewhile
from pathlib import Path
from typing import Annotated, Any

import typer

from gemmtune.tuner.dev.vllm.cases import CASES, TINY_LOAD, Kernel, Load
from gemmtune.tuner.dev.vllm.remote import EngineError, RemoteEngine

Engines = dict[Kernel, RemoteEngine]
Outputs = Sequence[Sequence[tuple[int, float]]]


def main(
    names: Annotated[list[str] | None, typer.Argument(metavar="CASE", help=", ".join(CASES))] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    logs: Annotated[Path, typer.Option(help="A folder for each engine's log.")] = Path("build/vllm"),
    start_within: Annotated[float, typer.Option(help="Seconds after which an engine is left out.")] = 600,
    profile: Annotated[bool, typer.Option(help="Also list the GPU kernels of a step of decoding.")] = False,
    tiny: Annotated[bool, typer.Option(help="Shrink everything, to try this script on a CPU.")] = False,
) -> None:
    """Compares vLLM's kernels with gemmtune's, inside real engines."""
    names = names or ["llama-3-8b"]
    if unknown := set(names) - set(CASES):
        raise typer.BadParameter(f"there is no case {unknown.pop()!r}; choose from {', '.join(CASES)}")
    load, deadline = TINY_LOAD if tiny else Load(), time.monotonic() + start_within
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        running: dict[str, Engines] = {name: {} for name in names}
        for name, engines in running.items():
            case = CASES[name].tiny() if tiny else CASES[name]
            for kernel in case.kernels:
                label = f"{name}-{kernel}"
                engines[kernel] = RemoteEngine(case, kernel, load, Path(scratch, label), logs / f"{label}.log")
                stack.callback(engines[kernel].stop)
        for name, engines in running.items():
            _await_start(name, engines, deadline)
        _warm_up(running)
        for name, engines in running.items():
            _compare_outputs(name, engines)
        for name, engines in running.items():
            _measure(name, engines, load, rounds)
        for name, batch in product(running, load.batches) if profile else ():  # Last, as it slows what follows.
            _profile(f"{name} GPU time, batch {batch}", running[name], batch)


def _await_start(name: str, engines: Engines, deadline: float) -> None:
    for kernel, engine in list(engines.items()):
        with _surviving(name, engines, kernel):
            seconds, held = engine.answer(deadline - time.monotonic()), engine.call("kernels")
            if {each.startswith("Gemmtune") for each in held} != {kernel == Kernel.GEMMTUNE}:
                raise EngineError(f"its layers hold {held}")
            print(f"{name} start-up, {kernel}: {seconds:.1f} s, with {', '.join(held)}", flush=True)


def _warm_up(running: dict[str, Engines]) -> None:
    everyone = [(name, kernel) for name, engines in running.items() for kernel in engines]
    for name, kernel in everyone:
        running[name][kernel].request("warm_up")
    for name, kernel in everyone:
        with _surviving(name, running[name], kernel):
            running[name][kernel].answer()


def _measure(name: str, engines: Engines, load: Load, rounds: int) -> None:
    for batch in load.batches:
        _race(f"{name} decode, batch {batch}", engines, "decode", batch, rounds)
    for batch in load.prefills:
        _race(f"{name} prefill, {batch * load.long_prompt} tokens", engines, "prefill", batch, rounds)
    if counts := _ask(name, engines, "compiled").get(Kernel.GEMMTUNE):
        print("{}: {} of our kernels were compiled during start-up, and {} since".format(name, *counts), flush=True)


def _compare_outputs(name: str, engines: Engines) -> None:
    outputs = _ask(name, engines, "outputs")
    if expected := outputs.pop(Kernel.DEFAULT, None):
        for kernel, found in outputs.items():
            print(f"{name} outputs, {kernel} against default: {agreement(found, expected)}", flush=True)


def agreement(found: Outputs, expected: Outputs) -> str:
    """A near tie sends two requests different ways, so each is compared up to its first different token."""
    differences = [
        abs(ours[1] - theirs[1])
        for pair in zip(found, expected, strict=True)
        for ours, theirs in takewhile(lambda step: step[0][0] == step[1][0], zip(*pair, strict=True))
    ]
    if not differences:
        return "no token is the same"
    return (
        f"{len(differences)} of {sum(map(len, expected))} tokens are the same, and their log-probabilities differ by "
        f"{statistics.mean(differences):.4f} on average and {max(differences):.4f} at most"
    )


def _race(title: str, engines: Engines, method: str, batch: int, rounds: int) -> None:
    speeds, order = defaultdict(list), random.Random(0)
    for _ in range(rounds):
        for kernel in order.sample(list(engines), len(engines)):
            with _surviving(title, engines, kernel):
                speeds[kernel].append(engines[kernel].call(method, batch))
    medians = {kernel: statistics.median(speeds[kernel]) for kernel in engines}
    for kernel, median in medians.items():
        ratio = f", {median / medians[Kernel.DEFAULT]:.3f}x the default" if Kernel.DEFAULT in medians else ""
        spread = f"{min(speeds[kernel]):.0f} to {max(speeds[kernel]):.0f}"
        print(f"{title}, {kernel}: {median:.0f} tokens/s ({spread}){ratio}", flush=True)


def _profile(title: str, engines: Engines, batch: int) -> None:
    for kernel, times in _ask(title, engines, "profile", batch).items():
        longest = ", ".join(f"{name.removeprefix('void ')[:32]} {us:.0f}" for name, us in times.most_common(5))
        print(f"{title}, {kernel}: {times.total():.0f} us a step; {longest}", flush=True)


def _ask(title: str, engines: Engines, method: str, *arguments: int) -> dict[Kernel, Any]:
    answers = {}
    for kernel, engine in list(engines.items()):
        with _surviving(title, engines, kernel):
            answers[kernel] = engine.call(method, *arguments)
    return answers


@contextmanager
def _surviving(title: str, engines: Engines, kernel: Kernel) -> Iterator[None]:
    """An engine that fails is left out, and the others go on."""
    try:
        yield
    except EngineError as error:
        print(f"{title}, {kernel}: left out, as {error}", flush=True)
        engines.pop(kernel).stop()


if __name__ == "__main__":
    typer.run(main)
