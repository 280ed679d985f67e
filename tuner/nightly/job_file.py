"""Reads a job file. docs/nightly.md lists its keys."""

import contextlib
import difflib
import functools
import itertools
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gemmtune.db.connection import DEFAULT_LOCATION, Location, sqlite_file
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys import registry
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.validation import convert, inside
from gemmtune.kernels.models.hub import is_hub_id
from gemmtune.reports.outputs import checked_output, is_among, is_table
from gemmtune.tuner.shapes import histogram, plan
from gemmtune.tuner.shapes.operation import operation
from gemmtune.tuner.shapes.request import Request
from gemmtune.tuner.workers.supervisor import DEADLINE_S

MAX_FILE_KB = 1024
_KINDS = {"str": "text", "int": "a whole number", "float": "a number", "bool": "true or false"}
_KINDS |= dict.fromkeys(("dict", "object"), "a table") | dict.fromkeys(("list", "array"), "a list")

S = TypeVar("S", bound=msgspec.Struct)


@dataclass(frozen=True)
class Outputs:
    table: Path
    summary: Path
    csv: Path | None
    report: Path | None


@dataclass(frozen=True)
class Job:
    path: Path
    sections: Sequence[Sequence[Request]]
    db: Location
    outputs: Outputs
    devices: Sequence[str]
    ray: str | None
    time_budget: float | None
    trials: int | None
    tolerance: float
    deadline: float

    @property
    def requests(self) -> list[Request]:
        return [request for section in self.sections for request in section]

    @property
    def names_a_model(self) -> bool:
        """As a folder, a config or a hub id."""
        sources = (source for request in self.requests for source in request.sources)
        return any(Path(each).is_dir() or Path(each).suffix == ".json" or is_hub_id(each) for each in sources)

    @functools.cached_property
    def cells(self) -> list[plan.Cell]:
        """Reads the sources, and refuses any mistake in them."""
        cells = []
        for number, section in enumerate(self.sections, 1):
            with inside(f"{self.path}: in [[tune]] number {number}, "):
                cells += _cells(section)
        return plan.joined(cells)


class _Top(msgspec.Struct):
    db: str = DEFAULT_LOCATION
    devices: list[str] = []
    ray: str | None = None
    time_budget: float | None = None
    deadline: float = DEADLINE_S
    trials: int | None = None
    tolerance: float = 0.1
    output: dict[str, Any] = {}
    tune: list[dict[str, Any]] = []


class _Output(msgspec.Struct):
    table: str = "table.json"
    summary: str = "summary.json"
    csv: str | None = None
    report: str | None = None


class _Tune(msgspec.Struct):
    """A section also takes the fields of its operation's key."""

    preset: str | None = None
    shapes: list[str] = []
    sources: list[str] = []
    tp: list[int] = []
    fused: bool = True
    m: list[int | str] = []
    op: str = "int4"
    kernel: str | None = None


def read(path: Path, db: Location | None = None) -> Job:
    """`db` replaces the file's. Paths in the file are relative to it, since cron starts elsewhere."""
    with path.open("rb") as file:
        content = file.read((MAX_FILE_KB << 10) + 1)
    with inside(f"{path}: "):
        if len(content) > MAX_FILE_KB << 10:
            raise InputError(f"a job file may have at most {MAX_FILE_KB} KB")
        job = _parse(_section(_decode(content), _Top), path, db)
    if not job.names_a_model:  # A model's shapes need torch, which an idle run does without.
        _ = job.cells
    return job


def summary_path(path: Path) -> Path:
    """Of a job that is refused. Its line is read alone, since the rest may not even be TOML."""
    with contextlib.suppress(OSError, ValueError, TypeError), path.open("rb") as file:
        if line := re.search(rb"""^[^#\n]*\b(summary\s*=\s*("[^"]*"|'[^']*'))""", file.read(MAX_FILE_KB << 10), re.M):
            return _within(path.parent, _decode(line[1])["summary"])
    return path.parent / _Output().summary


def _decode(content: bytes) -> dict[str, Any]:
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text, which TOML must be") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not TOML: {error}") from None


def _section(values: Mapping[str, Any], kind: type[S]) -> S:
    """Wherever a list may stand, so may one value."""
    lists = {field.name for field in msgspec.structs.fields(kind) if field.default_factory is list}
    for name, value in values.items():
        if name not in kind.__struct_fields__:
            raise InputError(f"there is no key {name!r}; {_advice(name, kind.__struct_fields__)}")
        if value == [] and name in lists:
            raise InputError(f"{name} is an empty list")
        for text in (each for each in _listed(value) if isinstance(each, str)):
            if not text.strip():
                raise InputError(f"{name} is blank")
            if min(text) < " ":
                raise InputError(f"{name} holds a control character; put backslashes in single quotes")
    return convert({name: _listed(each) if name in lists else each for name, each in values.items()}, kind, _mismatch)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _advice(name: str, known: Sequence[str]) -> str:
    if name in _Top.__struct_fields__:  # TOML gives a key to the last heading above it.
        return "move it above the first section"
    near = difflib.get_close_matches(name, known, 1)
    return f"did you mean {near[0]!r}?" if near else f"the keys here are {', '.join(known)}"


def _mismatch(name: str, expected: list[str], value: object) -> str:
    wanted, found = " or ".join(map(_KINDS.__getitem__, expected)), _KINDS.get(type(value).__name__, "a date or time")
    return f"{name.partition('[')[0]} must be {wanted}, not {found}"


def _parse(top: _Top, path: Path, db: Location | None) -> Job:
    if db is None:
        db = path.parent / file if (file := sqlite_file(top.db)) else top.db
    for name in ("time_budget", "deadline", "trials", "tolerance"):
        if (value := getattr(top, name)) is not None and not 0 < value < 1e9:
            raise InputError(f"{name} must be more than 0 and less than 10^9, not {value}")
    if top.tolerance >= 1:
        raise InputError(f"tolerance is a share, such as 0.1 for 10%, and must be under 1, not {top.tolerance:g}")
    if top.devices and top.ray:
        raise InputError("devices names local GPUs, and cannot be used with ray")
    if not top.tune:
        raise InputError("there is no [[tune]] section")
    sections = []
    for number, values in enumerate(top.tune, 1):
        with inside(f"in [[tune]] number {number}, "):
            sections.append(_requests(values, path.parent))
    inputs = [path, *(source for section in sections for source in section[0].sources if isinstance(source, Path))]
    routings = (each for values in top.tune for each in _listed(values.get(histogram.FIELD)))
    inputs += filter(None, (histogram.named_file(each, path.parent) for each in routings))
    with inside("in [output], "):
        outputs = _outputs(_section(top.output, _Output), path.parent, db, inputs)
    limits = top.time_budget, top.trials, top.tolerance, top.deadline
    return Job(path, sections, db, outputs, top.devices, top.ray, *limits)


def _outputs(section: _Output, folder: Path, db: Location, inputs: Sequence[Path]) -> Outputs:
    names = msgspec.structs.asdict(section)
    paths = {name: checked_output(_within(folder, each), db) for name, each in names.items() if each is not None}
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise InputError("two outputs are the same file")
    for name in (name for name, path in paths.items() if is_among(path, inputs)):
        raise InputError(f"{name} would overwrite {paths[name]}, which the job reads")
    for name in (name for name, path in paths.items() if name != "table" and is_table(path)):
        raise InputError(f"{name} would overwrite the table {paths[name]}")
    return Outputs(paths["table"], paths["summary"], paths.get("csv"), paths.get("report"))


def _requests(values: Mapping[str, Any], folder: Path) -> list[Request]:
    """One for each combination of the values of the key's fields."""
    common = _section({name: values[name] for name in values.keys() & _Tune.__struct_fields__}, _Tune)
    op = operation(common.op, common.kernel, folder)
    kinds = {name: kind for name, kind in registry.field_types(op).items() if name not in ("n", "k")}
    fields: list[Any] = [(name, list[kind], []) for name, kind in kinds.items()]  # type: ignore[valid-type]
    tune: Any = _section(values, msgspec.defstruct("_TuneKey", fields, bases=(_Tune,)))
    if not (tune.preset or tune.shapes or tune.sources):
        raise InputError("name a preset, shapes or sources")
    sources, m = [_located(each, folder) for each in tune.sources], ",".join(map(str, tune.m)) or None
    variants = itertools.product(*(dict.fromkeys(getattr(tune, name) or [None]) for name in kinds))
    given = (histogram.with_profile(op, dict(zip(kinds, each, strict=True)), folder) for each in variants)
    return [Request(tune.preset, tune.shapes, sources, tune.tp or None, tune.fused, m, op, each) for each in given]


def _cells(requests: Sequence[Request]) -> list[plan.Cell]:
    cells = [cell for request in requests for cell in request.cells()]
    if any(isinstance(cell.problem.key, CkKey) for cell in cells):  # A source's rows may name their own operation.
        raise InputError("gemmtune does not run Composable Kernel's instances itself; use `gemmtune ck`")
    return cells


def _located(source: str, folder: Path) -> Path | str:
    """What is no file here may be a hub id, but never a file in the folder that cron happened to start in."""
    path = _within(folder, source)
    return path if path.exists() or Path(source).exists() else source


def _within(folder: Path, name: str) -> Path:
    return folder / os.path.expanduser(name)  # noqa: PTH111  # Path's own raises for an unknown user.
