"""A pickle names the module that a class was in when it was saved, so those names stay importable."""

import sys
from types import ModuleType

import lazy_loader

_PACKAGE = "gemmtune.kernels"
# The old module, the new one, and the classes that users may have pickled.
_MOVED = (
    ("errors", "core.errors", ("CompileError", "InputError", "NotTunedError", "TuningError")),
    ("problem", "core.problem", ("Config", "Device", "Environment")),
    ("table", "core.table", ("Entry", "Row", "Timing")),
    ("batched.key", "core.keys.batched", ("BatchedKey",)),
    ("grouped.key", "core.keys.grouped", ("GroupedKey",)),
    ("int4x4.key", "core.keys.int4x4", ("Int4x4Key",)),
    ("int4.key", "formats.int4.format", ("Int4Key",)),
    ("int8.key", "formats.int8.format", ("Int8Key",)),
    ("int4.packing", "formats.int4.packing", ("Int4Weight",)),
    ("int8.packing", "formats.int8.packing", ("Int8Weight",)),
)


def alias_old_modules() -> None:
    for old, new, classes in _MOVED:
        for name in (f"{_PACKAGE}.{old.partition('.')[0]}", f"{_PACKAGE}.{old}"):
            module = sys.modules.setdefault(name, ModuleType(name))
        vars(module)["__getattr__"] = lazy_loader.attach(_PACKAGE, submod_attrs={new: classes})[0]
