"""Reads what `ckProfiler gemm_b_scale` prints. Lines that are not its own are passed over."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.problem import Problem
from gemmtune.tuner.shapes.document import Document

# What our script adds to a log.
ANNOUNCEMENT, EXIT_STATUS = "gemmtune: ckProfiler runs to come:", "gemmtune: ckProfiler exit status:"

OWN_SWEEP = (1, 2, 4, 8, 16, 19, 32, 38)  # What ckProfiler tries when KBatch is not positive.
DEFAULT_ITERATIONS = 10
MAX_LINE = 1000  # Only a dump of a tensor is longer.

_INT = r"(-?\d{1,12})"
_TYPE = r"(Device\w{1,80}<.*)"
# None is anchored at the start of the line, where a CI service or a job scheduler may put a prefix.
_PATTERNS = {
    "result": rf"\bPerf: (-?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|inf|nan)) ms, \S+ TFlops, \S+ GB/s, {_TYPE}, KBatch {_INT}$",
    "unsupported": rf"{_TYPE} does not support this problem$",
    "best": rf"Best Perf for .* M = {_INT} N = {_INT} K = {_INT} StrideA .* GB/s,",
    "foreign": r"\bPerf\b.* TFlops",
    "wrong": r"Error: Incorrect results|max err:",
    "start": rf"\bM:{_INT}, N:{_INT}, K:{_INT}, StrideA:{_INT}, StrideB:{_INT}, StrideC:{_INT}, KBatch:{_INT}$",
    "settings": rf"n_warmup:{_INT}, n_iter:{_INT}, rotating:(\d{{1,20}})$",
    "types": r"\bF16_I4_F16 MK_NK_MN K_128$",
    "scales": r"\bb1_k_n: ",
    "found": r"\bfound (\d{1,6}) instances$",
    "status": rf"{EXIT_STATUS} {_INT}$",
    "announcement": rf"{ANNOUNCEMENT} {_INT}$",
}
_KINDS = {kind: re.compile(pattern) for kind, pattern in _PATTERNS.items()}
_FOREIGN = "not a whole log of `ckProfiler gemm_b_scale`"
_KEEP_ORDER = "capture both streams in one file, with 2>&1"


@dataclass(frozen=True)
class Result:
    position: int  # of the instance in ckProfiler's list
    kbatch: int
    time_ms: float
    is_wrong: bool


@dataclass(frozen=True)
class Invocation:
    """One run of ckProfiler. It has no result for what CK does not support."""

    problem: Problem[CkKey]
    iterations: int
    rotating_bytes: int
    type_strings: Sequence[str]  # one for each instance, in order
    results: Sequence[Result]


@dataclass(frozen=True)
class _Line:
    number: int
    kind: str
    values: Sequence[str]


def read(document: Document) -> list[Invocation]:
    """Refuses the whole log if any run in it is cut short, untimed or of another operation."""
    lines = list(_lines(document))
    invocations = [_invocation(document, run) for run in _runs(document, lines)]
    if not invocations:
        raise document.error(f"{_FOREIGN} in UTF-8: no line gives M, N, K, the strides and KBatch")
    announced = sum(int(line.values[0]) for line in lines if line.kind == "announcement")
    if len(invocations) < announced:
        document.warn(f"it is cut short, with {len(invocations)} of the script's {announced} runs")
    return invocations


def _lines(document: Document) -> Iterator[_Line]:
    for number, raw in enumerate(document.text.split("\n"), 1):
        if len(raw) <= MAX_LINE and (text := " ".join(raw.split())):
            for kind, pattern in _KINDS.items():
                if found := pattern.search(text):
                    yield _Line(number, kind, found.groups())
                    break


def _runs(document: Document, lines: Sequence[_Line]) -> Iterator[list[_Line]]:
    """Each goes from its line of sizes to its Best Perf line."""
    run: list[_Line] = []
    shows_errors = False  # in the run that ended last, until its exit status is seen
    for line in lines:
        if run and line.kind in ("start", "status", "announcement"):
            break
        if line.kind == "start" or run:
            run.append(line)
            if line.kind == "best":
                yield run
                run, shows_errors = [], any(each.kind == "wrong" for each in run)
        elif line.kind == "status":
            if (status := int(line.values[0])) and not (status == 1 and shows_errors):
                raise document.error(f"ckProfiler ended with status {status}; see the lines above", line.number)
            shows_errors = False
        elif line.kind == "wrong":
            raise document.error(f"a verification error stands outside any run; {_KEEP_ORDER}", line.number)
        elif line.kind in ("result", "unsupported", "best", "foreign"):
            raise document.error(f"{_FOREIGN}: this is another operation's result, or its start is lost", line.number)
    if run:
        cause = "the run that starts here is cut short, with no Best Perf line; repeat it, or delete its lines"
        raise document.error(cause, run[0].number)


def _invocation(document: Document, run: Sequence[_Line]) -> Invocation:
    said = {line.kind: line.values for line in run}
    try:
        if not {"types", "scales", "found"} <= said.keys():
            raise InputError(f"{_FOREIGN} with data type 8, layout 1 and scale block 1")
        problem, kbatches = _request(said["start"], said["best"])
        type_strings, results = _results(run, int(said["found"][0]), kbatches)
        _check_usable(results)
    except InputError as error:
        raise document.error(error, run[0].number) from None
    _, iterations, rotating = map(int, said.get("settings", (1, DEFAULT_ITERATIONS, 0)))
    return Invocation(problem, iterations, rotating, type_strings, results)


def _request(start: Sequence[str], best: Sequence[str]) -> tuple[Problem[CkKey], Sequence[int]]:
    """The Best Perf line only closes the run: its winner may have failed verification, or read the wrong scales."""
    m, n, k, *strides, kbatch = map(int, start)
    if [m, n, k] != list(map(int, best)):
        raise InputError("the run that starts here ends with another problem's Best Perf line")
    if not 1 <= m <= MAX_M:
        raise InputError(f"M must be from 1 to {MAX_M}, not {m}")
    if any(stride >= 0 and stride != packed for stride, packed in zip(strides, (k, k, n), strict=True)):
        raise InputError("the operands of this run are not packed; give -1 for each stride")
    return Problem(CkKey(n, k), m), (kbatch,) if kbatch > 0 else OWN_SWEEP


def _results(run: Sequence[_Line], instances: int, kbatches: Sequence[int]) -> tuple[list[str], list[Result]]:
    """Lines come by instance, then by KBatch. A verification error comes before the time that it belongs to."""
    trials = [(before, line) for before, line in itertools.pairwise(run) if line.kind in ("result", "unsupported")]
    if len(trials) != (expected := instances * len(kbatches)):
        raise InputError(f"the run that starts here has {len(trials)} readable results in place of {expected}")
    for line, after in itertools.pairwise(run):
        if line.kind == "wrong" and after.kind not in ("wrong", "result"):
            raise InputError(f"the verification error on line {line.number} precedes no time; {_KEEP_ORDER}")
    type_strings: list[str] = []
    results = []
    for index, (before, line) in enumerate(trials):
        position, step = divmod(index, len(kbatches))
        time, name, kbatch = line.values if line.kind == "result" else (None, line.values[0], kbatches[step])
        if step == 0:
            type_strings.append(name)
        if name != type_strings[position] or int(kbatch) != kbatches[step]:
            raise InputError(f"line {line.number} is out of order; give each ckProfiler process a log of its own")
        if time is not None:
            results.append(Result(position, kbatches[step], float(time), before.kind == "wrong"))
    return type_strings, results


def _check_usable(results: Sequence[Result]) -> None:
    if results and all(each.time_ms == 0 for each in results):
        raise InputError("this run was not timed; give 1 for ckProfiler's `time kernel` argument")
    # Storing these would bar every instance for good.
    if (unsplit := [each for each in results if each.kbatch == 1]) and all(each.is_wrong for each in unsplit):
        raise InputError("every instance fails verification, even with KBatch 1; suspect this ckProfiler's own check")
