"""Imports the kernel that `--kernel` or a job file names. Nothing that a table or a database holds comes here."""

import contextlib
import hashlib
import importlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.ops.tunable.declaration import Declaration, register, summary

BUILT_IN = {"vllm-moe": "gemmtune.kernels.engines.vllm_moe.kernel:vllm_moe"}
_SLOW_IMPORTS = {"vllm-moe": "gemmtune.kernels.engines.vllm_moe.engine"}


@dataclass(frozen=True)
class Origin:
    """Where a worker finds a kernel."""

    module: str | Path  # a module's name, or a file
    attribute: str | None  # None for the module's only kernel
    folder: Path | None  # holds the file's neighbours, or perhaps the module

    def __str__(self) -> str:
        return next((name for name, text in BUILT_IN.items() if text.startswith(f"{self.module}:")), str(self.module))


# Of the kernels that were asked for, by name. One that no module can supply is pickled whole.
ORIGINS: dict[str, Origin | bytes] = {}
_current: dict[Path, str] = {}  # each file's module
_importing: list[Origin] = []


def load(kernel: str | os.PathLike[str] | Callable[..., Any], folder: Path | None = None) -> Declaration:
    """From FILE.py:FUNCTION, MODULE:FUNCTION or the function itself. Files are relative to `folder`."""
    if _importing:
        raise InputError('it tunes as it is imported; put that call under `if __name__ == "__main__":`')
    if isinstance(kernel, str | os.PathLike):
        found = find(origin := _parse(os.fspath(kernel), folder or Path.cwd()))
        ORIGINS[found.name] = origin
        return found
    if (declared := _declaration(kernel)) is None:
        raise InputError(f"{kernel!r} is not a @tunable function")
    register(declared)
    ORIGINS[declared.name] = _origin_of(kernel, declared)
    return declared


def find(origin: Origin | bytes) -> Declaration:
    declared: Declaration = cloudpickle.loads(origin) if isinstance(origin, bytes) else _imported(origin)
    register(declared)  # Another of its name may have come since.
    return declared


def load_in_worker(origin: Origin | bytes) -> None:
    """Also imports what the kernel would on its first call, which then falls under no deadline."""
    if module := _SLOW_IMPORTS.get(find(origin).name):
        importlib.import_module(module)


def _imported(origin: Origin) -> Declaration:
    with _blaming(origin):
        if origin.folder and str(origin.folder) not in sys.path:
            sys.path.append(str(origin.folder))  # Last, so that a neighbour such as `random.py` hides no library.
        module = _run_file(origin.module) if isinstance(origin.module, Path) else importlib.import_module(origin.module)
    found = {name: declared for name, value in vars(module).items() if (declared := _declaration(value))}
    if origin.attribute in found or (origin.attribute is None and len(found) == 1):
        return found[origin.attribute or next(iter(found))]
    if origin.attribute in vars(module):
        raise InputError(f"{origin.attribute} in {origin} is not decorated with @tunable")
    if not found:
        raise InputError(f"{origin} has no @tunable function")
    problem = f"has no {origin.attribute}" if origin.attribute else "has several kernels"
    raise InputError(f"{origin} {problem}; after the colon, name one of {', '.join(found)}")


def _parse(text: str, folder: Path) -> Origin:
    place, colon, attribute = (text := BUILT_IN.get(text.strip(), text.strip())).rpartition(":")
    if not (colon and attribute.isidentifier()):
        place, attribute = text, ""
    if place.endswith(".py"):
        if not (path := (folder / Path(place).expanduser()).resolve()).is_file():
            raise InputError(f"there is no file {path}")
        return Origin(path, attribute or None, path.parent)
    if not all(map(str.isidentifier, place.split("."))):
        raise InputError(f"a kernel is FILE.py:FUNCTION, MODULE:FUNCTION or {', '.join(BUILT_IN)}, not {text!r}")
    return Origin(place, attribute or None, None if text in BUILT_IN.values() else folder.resolve())


def _origin_of(function: object, declared: Declaration) -> Origin | bytes:
    """A script is run again in each worker only if its kernel cannot be pickled, as Triton's cannot."""
    namespace = getattr(sys.modules.get(name := getattr(function, "__module__", "")), "__dict__", {})
    attribute = next((each for each, value in namespace.items() if value is function), None)
    path = Path(namespace.get("__file__") or "").resolve()
    origin = Origin(name, attribute, None) if namespace.get("__package__") else Origin(path, attribute, path.parent)
    is_importable = attribute is not None and path.is_file()
    if is_importable and name != "__main__":
        return origin
    try:
        declared.source_hash  # noqa: B018  # Cached, so that it travels with the code.
        return bytes(cloudpickle.dumps(declared))
    except Exception as error:
        if is_importable:
            return Origin(path, attribute, path.parent)
        way_out = "define it at the top level of a .py file"
        raise InputError(f"{declared.name} cannot be sent to the workers ({summary(error)}); {way_out}") from None


def _declaration(value: object) -> Declaration | None:
    found = getattr(value, "__dict__", {}).get("declaration") if callable(value) else None
    return found if isinstance(found, Declaration) else None


def _run_file(path: Path) -> ModuleType:
    """Once for each content. Python's own bytecode cache would miss an edit within the second."""
    source = path.read_bytes()
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if _current.get(path) != name:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(source, path, "exec"), vars(module))
        _current[path] = name
    return sys.modules[name]


@contextlib.contextmanager
def _blaming(origin: Origin) -> Iterator[None]:
    """What the kernel's module prints must not mix with a command's results."""
    _importing.append(origin)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error
    except (Exception, SystemExit) as error:
        lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(origin)]
        place = f", at line {lines[-1]}" if lines else ""
        raise InputError(f"{origin} cannot be imported{place}: {summary(error)}") from error
    finally:
        _importing.pop()
