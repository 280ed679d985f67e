"""A safetensors checkpoint's files, and the tensors in them."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.models.scheme import read_json, read_scheme

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Checkpoint:
    """Reads one tensor at a time, so that a whole checkpoint is never in memory beside the model."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        path = _local_path(source)
        self.scheme = read_scheme(path if path.is_dir() else path.parent)
        self._files: dict[str, Any] = {}
        for shard in _shards(path) if path.is_dir() else [path]:
            try:
                file: Any = safe_open(shard, "pt")
            except (OSError, SafetensorError) as error:
                raise InputError(f"cannot read {shard.name} ({error}); download it again") from None
            for name in file.keys():  # noqa: SIM118 (It is not a mapping.)
                if name in self._files:
                    raise InputError(f"{name} is in {shard.name} and another file; name the one file to load")
                self._files[name] = file
        self.names = frozenset(self._files)

    def read(self, name: str, device: torch.device) -> torch.Tensor:
        # Without a copy, the model would change or crash when the file is overwritten.
        tensor: torch.Tensor = self._files[name].get_tensor(name).to(device, copy=True)
        return tensor


def _local_path(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        return path
    if not (isinstance(source, str) and HUB_ID.fullmatch(source)) or path.suffix == ".safetensors":
        raise InputError("there is no such file or folder; name one, or a hub id such as owner/model")
    from huggingface_hub import snapshot_download  # Slow to import, and a server with local files never needs it.

    try:
        read_scheme(Path(snapshot_download(source, allow_patterns="*.json")))  # Refuses before gigabytes are fetched.
        return Path(snapshot_download(source, allow_patterns=["*.json", "*.safetensors"]))
    except InputError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"it is not a folder, and the hub did not give it: {cause}") from None


def _shards(folder: Path) -> list[Path]:
    indexes = sorted(folder.glob("*.safetensors.index.json"))
    if len(indexes) > 1:
        raise InputError(f"both {indexes[0].name} and {indexes[1].name} list shards; keep one checkpoint in a folder")
    if indexes:
        files = read_json(indexes[0]).get("weight_map")
        if not isinstance(files, dict):
            raise InputError(f"{indexes[0].name} has no weight_map; download it again")
        return sorted({folder / str(name) for name in files.values()})
    if not (shards := sorted(folder.glob("*.safetensors"))):
        raise InputError("it holds no .safetensors file; convert the checkpoint to that format")
    return shards
