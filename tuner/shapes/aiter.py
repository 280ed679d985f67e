"""The lines that aiter logs when it looks a GEMM up in its tuned tables, among any other output."""

import re

from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner.shapes.log import Call

_START = re.compile(r"\bshape\sis\s+[BM]\s*:", re.IGNORECASE)
_VALUE = re.compile(r"\b([bmnk]|dtype) *[:=] *['\"]?((?:[^\s,'\"]|,(?=\d))+)", re.IGNORECASE)


def recognises(text: str) -> bool:
    return bool(_START.search(text))


def parse(line: str) -> Call | None:
    _, *messages = _START.split(line)
    if not messages:
        return None
    if len(messages) > 1:
        raise InputError("several GEMMs share this line; give each message a line of its own")
    pairs = _VALUE.findall(line, line.lower().index("shape is"))
    values = {name.lower(): value for name, value in reversed(pairs)}  # The first is the call's own.
    if missing := [name.upper() for name in "mnk" if name not in values]:
        raise InputError(f"aiter's message has no {' or '.join(missing)}; complete the line or remove it")
    return Call(m=values["m"], n=values["n"], k=values["k"], batch=values.get("b", "1"), dtype=values.get("dtype", ""))
