"""A `@tunable` kernel's instance is named by its parameters, so a table holds them: `BLOCK_M=16,mode=tma,kbatch`.

Values are JSON, less the quotes around a plain word. A bare `kbatch` says that the kernel takes the row's KBatch.
"""

import json
import re
from collections.abc import Mapping

from gemmtune.kernels.core.problem import Config, Key

ParamValue = int | float | str | bool | None
Params = dict[str, ParamValue]
KBATCH, NO_PARAMS = "kbatch", "defaults"

_WORD = re.compile(r"[\w.+-]+")
_ITEM = re.compile(r'(\w+)(?:=("(?:[^"\\]|\\.)*"|[\w.+-]+))?(?:,|\Z)')


def config_of(params: Mapping[str, ParamValue]) -> Config:
    items = [f"{name}={_spelt(value)}" for name, value in sorted(params.items()) if name != KBATCH]
    if KBATCH in params:
        return Config(",".join([*items, KBATCH]), int(params[KBATCH] or 1))
    return Config(",".join(items) or NO_PARAMS)


def params_of(config: Config) -> Params | None:
    """None if the instance's name is not such a list."""
    params, position = Params(), 0
    while config.instance != NO_PARAMS and position < len(config.instance):
        item = _ITEM.match(config.instance, position)
        if not item or (item[2] is None) != (item[1] == KBATCH):
            return None
        params[item[1]], position = config.kbatch if item[2] is None else _value(item[2]), item.end()
    return params


def stored_params(key: Key, config: Config) -> Params | None:
    """None for gemmtune's own kernels, whose instances have names of another kind."""
    return params_of(config) if key.operation == "tunable" else None


def _spelt(value: ParamValue) -> str:
    return value if isinstance(value, str) and _WORD.fullmatch(value) and _value(value) == value else json.dumps(value)


def _value(text: str) -> ParamValue:
    try:
        value: ParamValue = json.loads(text, parse_constant=str)
    except ValueError:
        return text
    return value
