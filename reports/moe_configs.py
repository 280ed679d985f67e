"""The rows of `vllm-moe`, as the folders of JSON files that vLLM and SGLang load."""

import importlib.metadata
import json
import re
from collections.abc import Callable, Iterator, Mapping

from gemmtune.db.selectors import describe
from gemmtune.kernels.core.errors import InputError, NotTunedError
from gemmtune.kernels.core.keys.vllm_moe import VLLM_DTYPES, VllmMoeKey
from gemmtune.kernels.core.params import Params, params_of
from gemmtune.kernels.core.problem import Device
from gemmtune.kernels.core.table import Entry, Table

PARAMETERS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")


def to_vllm(table: Table) -> Mapping[str, bytes]:
    """For VLLM_TUNED_CONFIG_FOLDER."""
    return _files(table, vllm_name, VllmMoeKey.runnable)


def vllm_name(key: VllmMoeKey, device: Device) -> str:
    gpu = re.sub(r"[\s/]+", "_", device.name)
    return _file_name(key, key.n, "NVIDIA_H200" if "H200" in gpu.split("_") else gpu).replace(" ", "")


def to_sglang(table: Table) -> Mapping[str, bytes]:
    """For SGLANG_MOE_CONFIG_DIR. SGLang counts int4's N in bytes, and has a folder for each release of Triton."""

    def name(key: VllmMoeKey, device: Device) -> str:
        n, gpu = key.n // 2 if key.weights == "int4" else key.n, re.sub(r"[ /]", "_", device.name)
        return f"configs/triton_{_triton_version().replace('.', '_')}/{_file_name(key, n, gpu)}"

    return _files(table, name, lambda key, params, m: params)


def _files(
    table: Table, name: Callable[[VllmMoeKey, Device], str], adapt: Callable[[VllmMoeKey, Params, int], Params]
) -> Mapping[str, bytes]:
    files, owners = {}, dict[str, Entry]()
    for entry in table:
        if isinstance(key := entry.key, VllmMoeKey):
            if (owner := owners.setdefault(file := name(key, entry.device), entry)) is not entry:
                both = f"{describe(*owner.place)} and {describe(*entry.place)}"
                raise InputError(f"{both} would both be {file}; select one, with --dtype, --device or --field")
            configs = {str(m): adapt(key, params, m) for m, params in _ends(entry, key)}
            files[file] = f"{json.dumps(configs, indent=4)}\n".encode()
    if not files:
        raise NotTunedError("there are no rows of vllm-moe to export; run `gemmtune tune --kernel vllm-moe` first")
    return files


def _ends(entry: Entry, key: VllmMoeKey) -> Iterator[tuple[int, Params]]:
    """An engine takes the nearest M that a file lists, so both ends of each row give every M its own row."""
    ms = {m for row in entry.rows for m in (row.m_min, row.m_max) if m}
    for m in sorted(ms | ({key.last_cuda_m, key.last_cuda_m + 1} if key.last_cuda_m else set())):
        params = params_of(config := entry.row(m).config) or {}
        if params.keys() != set(PARAMETERS) or not all(type(each) is int for each in params.values()):
            raise InputError(f"{config.instance!r} is not a config of vllm-moe; tune {key} again")
        yield m, {name: params[name] for name in PARAMETERS}


def _file_name(key: VllmMoeKey, n: int, gpu: str) -> str:
    dtype = f",dtype={VLLM_DTYPES[key.weights]}" if key.weights else ""
    blocks = f",block_shape={key.block_shape}" if key.block_shape and all(key.block_shape) else ""
    return f"E={key.experts},N={n},device_name={gpu}{dtype}{blocks}.json"


def _triton_version() -> str:
    try:
        return importlib.metadata.version("triton").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        raise InputError("SGLang's folder is named for its Triton; export where that is installed") from None
