"""The hipblaslt-bench commands that hipBLASLt logs, among any other output."""

import re

from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner.shapes.log import Call

_COMMAND = re.compile(r"hipblaslt-bench(?:\.exe)?[\s\\]+(?=-[-a-z])")
_OPTION = re.compile(
    r"(?<!\S)--?(?:size)?(m|n|k|batch_count|transA|transB|a_type|b_type|precision|r)(?:\s+|=)[\"']?([^\s\"']+)"
)


def recognises(text: str) -> bool:
    return bool(_COMMAND.search(text))


def parse(line: str) -> Call | None:
    _, *commands = _COMMAND.split(line)
    if not commands:
        return None
    pairs = _OPTION.findall(line, line.index("hipblaslt-bench"))
    options = dict(pairs)
    if len(commands) > 1 or sum(name == "m" for name, _ in pairs) > 1:
        raise InputError("several GEMMs share this line; give each command a line of its own")
    if missing := [f"-{name}" for name in "mnk" if name not in options]:
        raise InputError(f"the hipblaslt-bench command has no {' or '.join(missing)}; complete the line or remove it")
    # From PyTorch, B holds the activations.
    dtype = next((options[name] for name in ("b_type", "a_type", "precision", "r") if name in options), "")
    batch, transposes = options.get("batch_count", "1"), (options.get("transA", "N"), options.get("transB", "N"))
    return Call(m=options["n"], n=options["m"], k=options["k"], batch=batch, dtype=dtype, transposes=transposes)
