"""NVRTC, behind a disk cache."""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gemmtune.kernels.errors import CompileError
from gemmtune.kernels.files import write_atomically

SHARED_HEADERS = Path(__file__).with_name("include")
INSTANCE_HEADER = "instance.cuh"


@functools.cache
def version() -> str | None:
    """NVRTC's version, or None where it is not installed."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        return None
    return f"NVRTC {major}.{minor}"


@functools.cache
def sources(path: Path) -> Mapping[str, str]:
    """The text of a file and of all that it includes, by name, itself first."""
    texts = {path.name: path.read_text()}
    for name in re.findall(r'^#include "(.+?)"', texts[path.name], re.MULTILINE):
        if name != INSTANCE_HEADER:
            texts |= sources(path.with_name(name) if path.with_name(name).exists() else SHARED_HEADERS / name)
    return texts


@functools.cache
def source_hash(path: Path) -> str:
    """Ignores comments and spacing, so that rewording makes no measurement stale."""
    code = re.sub(r"//.*|\s", "", "\n".join(sources(path).values()))
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def build(path: Path, instance_header: str, arch: str) -> bytes:
    """The cubin of a source file, with `instance_header` as its instance.cuh."""
    texts = {**sources(path), INSTANCE_HEADER: instance_header}
    options = [f"-arch={arch}", "-std=c++17", "-default-device", "--ptxas-options=-v"]
    digest = hashlib.sha256(json.dumps([texts, options, version()]).encode()).hexdigest()
    folder = Path(os.environ.get("GEMMTUNE_CACHE") or "~/.cache/gemmtune").expanduser()
    cached = folder / f"{digest[:32]}.cubin"
    with contextlib.suppress(OSError):
        return cached.read_bytes()
    cubin, log = _run_nvrtc(texts, options)
    if defect := find_defect(log):
        raise CompileError(defect)
    with contextlib.suppress(OSError):  # A cache that cannot be written costs time only.
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(cached, cubin)
    return cubin


def find_defect(log: str) -> str | None:
    """What ptxas's log shows that would make a correct kernel slow."""
    if notice := re.search(r"\((C75\d\d)\)[^\n]*(serialized|ignored)", log):
        what = "wgmma was serialised" if notice[2] == "serialized" else "setmaxnreg was ignored"
        return f"{what} (ptxas notice {notice[1]})"
    if spill := re.search(r"\b([1-9]\d*) bytes (spill stores|stack frame)", log):
        return f"{spill[1]} bytes of registers spill"
    return None


def _run_nvrtc(texts: Mapping[str, str], options: list[str]) -> tuple[bytes, str]:
    from cuda.bindings import nvrtc

    name, *header_names = (name.encode() for name in texts)
    source, *headers = (text.encode() for text in texts.values())
    _, program = nvrtc.nvrtcCreateProgram(source, name, len(headers), headers, header_names)

    def fetch(size: Any, content: Any) -> bytes:
        buffer = bytearray(size(program)[1])
        content(program, buffer)
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace").rstrip("\0")
        if status:
            raise CompileError(f"NVRTC failed: {log.strip()}")
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
