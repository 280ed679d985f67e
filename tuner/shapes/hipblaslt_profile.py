"""The profile that hipBLASLt logs with HIPBLASLT_LOG_MASK=64: a line of YAML for each problem, with its calls."""

import re

import yaml

from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner.shapes.log import Call

_ENTRY = re.compile(r"- +\{(?=.{0,2000}?\bfunction['\"]? *: *['\"]?matmul)")


def recognises(text: str) -> bool:
    return bool(_ENTRY.search(text))


def parse(line: str) -> Call | None:
    if not (start := _ENTRY.search(line)):
        return None
    try:
        (entry,) = yaml.load(line[start.start() :], yaml.BaseLoader)  # This loader leaves every value as text.
        values = {name.lower(): str(value) for name, value in entry.items()}
    except (AttributeError, RecursionError, yaml.YAMLError):
        raise InputError("the profile's entry is not whole; give each one line, from `- {` to `}`") from None
    if missing := [name.upper() for name in "mnk" if name not in values]:
        raise InputError(f"the profile's entry has no {' or '.join(missing)}; complete the line or remove it")
    return Call(
        m=values["n"],
        n=values["m"],
        k=values["k"],
        batch=values.get("batch_count", "1"),
        dtype=values.get("b_type", values.get("a_type", "")),
        transposes=(values.get("transa", "N"), values.get("transb", "N")),
        count=values.get("call_count", "1"),
    )
