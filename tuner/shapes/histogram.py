"""Recorded histograms of a router's picks, as the `routing` field of a key."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.grouped import MAX_EXPERTS
from gemmtune.kernels.core.keys.registry import KEY_TYPES
from gemmtune.kernels.core.keys.routing import Profile
from gemmtune.tuner.shapes.document import load

FIELD = "routing"
_Count = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
_WANTED = "each expert's count as a JSON list, for one layer or for each of several"


def with_profile(op: str, fields: Mapping[str, Any], folder: Path = Path()) -> dict[str, Any]:
    """The fields that are given, with the profile of any file that `routing` names."""
    given = {name: value for name, value in fields.items() if value is not None}
    if op in KEY_TYPES and (path := named_file(given.get(FIELD), folder)):
        given[FIELD] = str(read(path))
    return given


def named_file(routing: object, folder: Path = Path()) -> Path | None:
    """None for a profile."""
    if isinstance(routing, os.PathLike) or (isinstance(routing, str) and not re.fullmatch(r"[\d/]*", routing)):
        return folder / os.path.expanduser(routing)  # noqa: PTH111  # Path's own may raise.
    return None


def read(path: Path) -> Profile:
    if not path.exists() or path.is_dir():  # It is no hub id or model.
        raise InputError(f"there is no file {path}; record the routing with GEMMTUNE_RECORD_ROUTING")
    document = load(path)
    try:
        values: list[Any] = msgspec.json.Decoder(list[_Count | list[_Count]]).decode_lines(document.text)
        nested = (each if each and isinstance(each[0], list) else [each] for each in values)
        layers = msgspec.convert([layer for each in nested for layer in each], list[list[float]])
    except msgspec.DecodeError as error:
        raise document.error(f"{error}; give {_WANTED}") from None
    if not (layers := list(filter(any, layers))):
        raise document.error(f"it counts no token; give {_WANTED}")
    if len(sizes := sorted(set(map(len, layers)))) > 1:
        raise document.error(f"it has layers of {sizes[0]} and of {sizes[-1]} experts; give each model its own file")
    if sizes[0] > MAX_EXPERTS:
        raise document.error(f"there may be {MAX_EXPERTS} experts, not {sizes[0]}; give {_WANTED}")
    return Profile.of(layers)
