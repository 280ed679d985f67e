"""Reads a job file. docs/nightly.md lists its keys."""

import dataclasses
import difflib
import itertools
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmtune.db.connection import DEFAULT_LOCATION, Location, sqlite_file
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys import registry
from gemmtune.reports.exporters import checked_output
from gemmtune.tuner.shapes import plan
from gemmtune.tuner.shapes.request import Request
from gemmtune.tuner.workers.supervisor import DEADLINE_S

MAX_FILE_KB = 1024
_KINDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    dict: "a table",
    list: "a list",
}


@dataclass(frozen=True)
class Outputs:
    table: Path
    summary: Path
    csv: Path | None
    report: Path | None


@dataclass(frozen=True)
class Job:
    cells: Sequence[plan.Cell]
    db: Location
    outputs: Outputs
    devices: Sequence[str]
    ray: str | None
    time_budget: float | None
    trials: int
    tolerance: float
    deadline: float


class _Section:
    """A TOML table, from which each key is taken once. `finish` refuses any that nobody asked for."""

    def __init__(self, values: Mapping[str, Any], place: str = "", top: "_Section | None" = None) -> None:
        self._values, self._place, self._top = values, place, top
        self._known: list[str] = []

    def one(self, name: str, kind: type, default: Any = None) -> Any:
        self._known.append(name)
        return self._checked(name, self._values[name], kind) if name in self._values else default

    def several(self, name: str, *kinds: type) -> list[Any]:
        """One value, or a list of them."""
        self._known.append(name)
        found = self._values.get(name, [])
        if name in self._values and found == []:
            raise InputError(f"{self._place}{name} is an empty list")
        return [self._checked(name, each, *kinds) for each in (found if isinstance(found, list) else [found])]

    def knows(self, name: str) -> bool:
        return name in self._known

    def positive(self, name: str, kind: type, default: Any = None) -> Any:
        if (value := self.one(name, kind, default)) is not None and not 0 < value < 1e9:
            raise InputError(f"{self._place}{name} must be more than 0 and less than 10^9, not {value}")
        return value

    def finish(self) -> None:
        for name in (name for name in self._values if name not in self._known):
            near = difflib.get_close_matches(name, self._known, 1)
            advice = f"did you mean {near[0]!r}?" if near else f"the keys here are {', '.join(self._known)}"
            if self._top and self._top.knows(name):  # TOML gives a key to the last heading above it.
                advice = "move it above the first section"
            raise InputError(f"{self._place}there is no key {name!r}; {advice}")

    def _checked(self, name: str, value: object, *kinds: type) -> object:
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            wanted = " or ".join(_KINDS[kind] for kind in kinds)
            raise InputError(f"{self._place}{name} must be {wanted}, not {_KINDS.get(type(value), 'a date or time')}")
        if isinstance(value, str) and not value.strip():
            raise InputError(f"{self._place}{name} is blank")
        if isinstance(value, str) and any(character < " " for character in value):
            raise InputError(f"{self._place}{name} holds a control character; put backslashes in single quotes")
        return value


def read(path: Path, db: Location | None = None) -> Job:
    """`db` replaces the file's. Paths in the file are relative to it, since cron starts elsewhere."""
    with path.open("rb") as file:
        content = file.read((MAX_FILE_KB << 10) + 1)
    try:
        if len(content) > MAX_FILE_KB << 10:
            raise InputError(f"a job file may have at most {MAX_FILE_KB} KB")
        return _parse(_Section(_decode(content)), path, db)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _decode(content: bytes) -> dict[str, Any]:
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text, which TOML must be") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not TOML: {error}") from None


def _parse(top: _Section, path: Path, db: Location | None) -> Job:
    folder, own_db = path.parent, top.one("db", str, DEFAULT_LOCATION)
    if db is None:
        db = folder / file if (file := sqlite_file(own_db)) else own_db
    places, ray = top.several("devices", str), top.one("ray", str)
    time_budget, deadline = top.positive("time_budget", float), top.positive("deadline", float, DEADLINE_S)
    trials, tolerance = top.positive("trials", int, 16), top.positive("tolerance", float, 0.1)
    output, parts = _Section(top.one("output", dict, {}), "in [output], ", top), top.several("tune", dict)
    top.finish()
    if tolerance >= 1:
        raise InputError(f"tolerance is a share, such as 0.1 for 10%, and must be under 1, not {tolerance}")
    if places and ray:
        raise InputError("devices names local GPUs, and cannot be used with ray")
    if not parts:
        raise InputError("there is no [[tune]] section")
    requests, cells = [], []
    for number, part in enumerate(parts, 1):
        try:
            own = _requests(_Section(part, top=top), folder)
            cells += _cells(own)
        except InputError as error:
            raise InputError(f"in [[tune]] number {number}, {error}") from None
        requests += own
    inputs = [path, *(source for request in requests for source in request.sources if isinstance(source, Path))]
    outputs = _outputs(output, folder, db, inputs)
    return Job(plan.joined(cells), db, outputs, places, ray, time_budget, trials, tolerance, deadline)


def _outputs(section: _Section, folder: Path, db: Location, inputs: Sequence[Path]) -> Outputs:
    defaults = {"table": "table.json", "summary": "summary.json", "csv": None, "report": None}
    names = {name: section.one(name, str, default) for name, default in defaults.items()}
    section.finish()
    paths = {name: checked_output(_within(folder, each), db) for name, each in names.items() if each is not None}
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise InputError("two outputs are the same file")
    read = {(each / "config.json" if each.is_dir() else each).resolve() for each in inputs}
    for name in (name for name, path in paths.items() if path.resolve() in read):
        raise InputError(f"in [output], {name} would overwrite {paths[name]}, which the job reads")
    return Outputs(paths["table"], paths["summary"], paths.get("csv"), paths.get("report"))


def _requests(section: _Section, folder: Path) -> list[Request]:
    """One for each combination of the values of the key's fields."""
    preset, shapes = section.one("preset", str), section.several("shapes", str)
    sources = [_located(each, folder) for each in section.several("sources", str)]
    tp, fused = section.several("tp", int) or None, section.one("fused", bool, True)
    m, op = ",".join(map(str, section.several("m", int, str))) or None, section.one("op", str, "int4")
    if op not in registry.KEY_TYPES:
        raise InputError(f"there is no operation {op!r}; choose from {', '.join(registry.KEY_TYPES)}")
    kinds: dict[str, Any] = {each.name: each.type for each in dataclasses.fields(registry.KEY_TYPES[op])}
    choices = {
        name: list(dict.fromkeys(section.several(name, kind))) or [None]
        for name, kind in kinds.items()
        if name not in ("n", "k")
    }
    section.finish()
    if not (preset or shapes or sources):
        raise InputError("name a preset, shapes or sources")
    variants = (dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values()))
    return [Request(preset, shapes, sources, tp, fused, m, op, fields) for fields in variants]


def _cells(requests: Sequence[Request]) -> list[plan.Cell]:
    cells = [cell for request in requests for cell in request.cells()]
    for op in {cell.problem.key.op for cell in cells}:  # A source's rows may name their own.
        registry.operation(op)  # Refuses one that has no kernels here.
    return cells


def _located(source: str, folder: Path) -> Path | str:
    """What is no file here may be a hub id, but never a file in the folder that cron happened to start in."""
    path = _within(folder, source)
    return path if path.exists() or Path(source).exists() else source


def _within(folder: Path, name: str) -> Path:
    return folder / os.path.expanduser(name)  # noqa: PTH111  # Path's own raises for an unknown user.
