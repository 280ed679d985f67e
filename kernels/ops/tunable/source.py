"""A hash of what a kernel is made of. Its measurements go stale when that changes."""

import contextlib
import functools
import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_UNVERSIONED = {*sys.stdlib_module_names, "gemmtune", "torch"}  # An environment records torch's version.


def source_hash(functions: Iterable[object], files: Iterable[Path], space: str) -> str:
    """Covers the files of these functions and of those that they call, and the versions of the libraries they use."""
    own, libraries = _reach([each for each in functions if each is not None])
    texts = sorted(b"\n".join(path.read_bytes().splitlines()) for path in {*files, *own} if path.is_file())
    versions = sorted((name, str(vars(sys.modules[name]).get("__version__"))) for name in libraries)
    return hashlib.sha256(repr((texts, versions, space)).encode()).hexdigest()[:12]


def _reach(roots: list[object]) -> tuple[set[Path], set[str]]:
    """A kernel's own package counts by its files even where it is installed."""
    home = {_package(_function(root)) for root in roots} - {"gemmtune", "torch"}
    files = {Path(each.__code__.co_filename) for each in map(_function, roots) if isinstance(each, FunctionType)}
    libraries, seen, waiting = set(), set(), list(roots)
    while waiting:
        value = _function(waiting.pop())
        if id(value) in seen or (package := _package(value)) is None:
            continue
        seen.add(id(value))
        if any(value is _function(root) for root in roots) or package in home or not _is_library(package):
            if isinstance(value, FunctionType):
                files.add(Path(value.__code__.co_filename))
                waiting += _named_by(value)
            elif isinstance(value, ModuleType):
                files.update(Path(file) for file in [getattr(value, "__file__", None) or ""] if file.endswith(".py"))
            else:
                waiting += vars(value if isinstance(value, type) else type(value)).values()
        elif package not in _UNVERSIONED:
            libraries.add(package)
    return files, libraries


def _function(value: object) -> object:
    """Beneath partials, bound methods, decorators and Triton's wrappers."""
    while True:
        if isinstance(value, functools.partial):
            value = value.func
        elif inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
            value = value.__func__
        elif inner := callable(value) and _wrapped(value):
            value = inner
        else:
            return value


def _wrapped(value: object) -> object:
    attributes = getattr(value, "__dict__", {})
    return attributes.get("__wrapped__") or (type(value).__module__.startswith("triton.") and attributes.get("fn"))


def _package(value: object) -> str | None:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    owner = value if isinstance(value, FunctionType | type) else type(value)
    return (owner.__module__ or "").partition(".")[0] or None


def _is_library(package: str) -> bool:
    file = vars(sys.modules[package]).get("__file__") if sys.modules.get(package) else None
    return package in _UNVERSIONED or (package != "__main__" and str(file).startswith(_LIBRARIES))


def _named_by(function: FunctionType) -> Iterator[object]:
    """The globals and closure variables that it names, and what it may take from any module among them."""
    names = set(_names(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # An empty cell.
            values.append(cell.cell_contents)
    modules = set()
    while values:
        yield (value := values.pop())
        if isinstance(value, ModuleType) and value not in modules and not _is_library(_package(value) or ""):
            modules.add(value)
            values += (vars(value)[name] for name in names if name in vars(value))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
