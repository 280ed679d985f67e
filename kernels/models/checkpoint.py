"""A safetensors checkpoint's files, and the tensors in them."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.models import hub
from gemmtune.kernels.models.quantization.config import PACKED, quantization_of, read_json, section_of
from gemmtune.kernels.models.quantization.scheme import Quantization

SINGLE_FILE = "model.safetensors"


class Checkpoint:
    """Reads one tensor at a time, so that a whole checkpoint is never in memory beside the model."""

    def __init__(self, files: Iterable[Path], quantization: Quantization | None) -> None:
        self.quantization = quantization
        self._files: dict[str, Any] = {}
        for shard in files:
            try:
                file: Any = safe_open(shard, "pt")
            except (OSError, SafetensorError) as error:
                raise InputError(f"cannot read {shard.name} ({error}); download it again") from None
            for name in file.keys():  # noqa: SIM118 (It is not a mapping.)
                if name in self._files:
                    raise InputError(f"{name} is in {shard.name} and another file; name the one file to load")
                self._files[name] = file
        self.names = frozenset(self._files)

    @classmethod
    def open(cls, source: str | os.PathLike[str]) -> Self:
        path = _local_path(source)
        quantization = _quantization_in(path if path.is_dir() else path.parent)
        return cls(_shards(path) if path.is_dir() else [path], quantization)

    def read(self, name: str, device: torch.device) -> torch.Tensor:
        # Without a copy, the model would change or crash when the file is overwritten.
        tensor: torch.Tensor = self._files[name].get_tensor(name).to(device, copy=True)
        return tensor

    def size(self, name: str) -> int:
        """The bytes of a tensor of codes."""
        tensor = self._files[name].get_slice(name)
        return math.prod(map(int, tensor.get_shape())) * (4 if tensor.get_dtype() == "I32" else 1)


def loadable(config: dict[str, Any], folder: Path) -> Quantization | None:
    """The settings of a checkpoint that can be decoded. None if it is unquantised, or if gemmtune packed it."""
    quantization = None if section_of(config) == PACKED else quantization_of(config, folder)
    if quantization is not None:
        quantization.layout()
    return quantization


def _quantization_in(folder: Path) -> Quantization | None:
    return loadable(read_json(folder / "config.json") if (folder / "config.json").exists() else {}, folder)


def _local_path(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        return path
    if not hub.is_hub_id(source):
        raise InputError("there is no such file or folder; name one, or a hub id such as owner/model")
    from huggingface_hub import snapshot_download

    with hub.one_line("it is not a folder, and the hub did not give it"):
        _quantization_in(
            Path(snapshot_download(str(source), allow_patterns="*.json"))
        )  # Refuses before gigabytes come.
        return Path(snapshot_download(str(source), allow_patterns=["*.json", "*.safetensors"]))


def _shards(folder: Path) -> list[Path]:
    indexes = sorted(folder.glob("*.safetensors.index.json"))
    if indexes and (folder / SINGLE_FILE).exists():  # As in transformers: saving again leaves an old index behind.
        return [folder / SINGLE_FILE]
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
