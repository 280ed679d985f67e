"""NVRTC, behind a disk cache."""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from gemmtune.kernels.core.errors import CompileError
from gemmtune.kernels.core.files import write_atomically
from gemmtune.kernels.core.problem import Device
from gemmtune.kernels.core.weight_format import CudaType

INCLUDE_PATH = (Path(__file__).with_name("include"), Path(__file__).parent.parent)
INSTANCE_HEADER, COMPONENTS_HEADER = "instance.cuh", "components.cuh"


class Components(NamedTuple):
    """The types that an operation gives a main loop, which finds them in components.cuh."""

    decoder: CudaType  # of the weights
    mma: CudaType
    epilogue: CudaType  # a template of the decoder's COLUMN_GAP
    visitor: CudaType  # a template; single_problem.cuh is the simplest

    def header(self) -> str:
        includes = "".join(f'#include "{each.header.name}"\n' for each in self)
        return f"""#pragma once
{includes}
using Decoder = {self.decoder.name};
using Mma = {self.mma.name};
using Epilogue = {self.epilogue.name}<Decoder::COLUMN_GAP>;
template <typename... Parts>
using ProblemVisitor = {self.visitor.name}<Parts...>;
"""


class DecoderOnly(NamedTuple):
    """The components of a kernel that multiplies nothing."""

    decoder: CudaType

    def header(self) -> str:
        return f'#pragma once\n#include "{self.decoder.header.name}"\nusing Decoder = {self.decoder.name};\n'


class Source(NamedTuple):
    path: Path
    components: Components | DecoderOnly | None = None


def included(name: str, header: str) -> CudaType:
    """A type from one of the shared headers."""
    return CudaType(name, INCLUDE_PATH[0] / header)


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
def target(device: Device) -> str | None:
    """What to compile for: a cubin runs on later GPUs of its major version, so NVRTC need not know this very one."""
    if not device.capability or version() is None:
        return None
    major, minor = divmod(device.capability, 10)
    known = [each for each in _supported_capabilities() if each // 10 == major and each % 10 <= minor]
    return f"sm_{max(known)}" + "a" * (device.capability == 90) if known else None


def _supported_capabilities() -> list[int]:
    from cuda.bindings import nvrtc

    return list(nvrtc.nvrtcGetSupportedArchs()[1])


@functools.cache
def sources(source: Source) -> Mapping[str, str]:
    """The text of a file and of all that it may include, by name, itself first."""
    folders = (source.path.parent, *INCLUDE_PATH)
    texts = {source.path.name: source.path.read_text()}
    if source.components:
        texts[COMPONENTS_HEADER] = source.components.header()
        texts |= {each.header.name: each.header.read_text() for each in source.components}
    unread = list(texts.values())
    while unread:
        for name in re.findall(r'^#include "(.+?)"', unread.pop(), re.MULTILINE):
            if name not in (INSTANCE_HEADER, *texts):
                texts[name] = next(folder / name for folder in folders if (folder / name).exists()).read_text()
                unread.append(texts[name])
    return texts


@functools.cache
def source_hash(source: Source) -> str:
    """Ignores comments and spacing, so that rewording makes no measurement stale."""
    code = re.sub(r"//.*|\s", "", "\n".join(sources(source).values()))
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def cache_folder() -> Path:
    return Path(os.environ.get("GEMMTUNE_CACHE") or "~/.cache/gemmtune").expanduser()


def defines(constants: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in constants.items())


def build(source: Source, instance_header: str, arch: str) -> bytes:
    """The cubin of a source file, with `instance_header` as its instance.cuh."""
    texts = {**sources(source), INSTANCE_HEADER: instance_header}
    options = [f"-arch={arch}", "-std=c++17", "-default-device", "--ptxas-options=-v"]
    digest = hashlib.sha256(json.dumps([texts, options, version()]).encode()).hexdigest()
    folder = cache_folder()
    cached = folder / f"{digest[:32]}.cubin"
    with contextlib.suppress(OSError):
        return cached.read_bytes()
    with contextlib.ExitStack() as lock:
        with contextlib.suppress(OSError):  # A cache that cannot be written costs time only.
            folder.mkdir(parents=True, exist_ok=True)
            lock.enter_context(FileLock(cached.with_suffix(".lock")))  # A model's ranks all want the same kernels.
            return cached.read_bytes()
        cubin, log = _run_nvrtc(texts, options)
        if defect := find_defect(log):
            raise CompileError(defect)
        with contextlib.suppress(OSError):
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

    if nvrtc.nvrtcVersion()[1:] >= (12, 9):
        options = [*options, "--no-cache"]  # A hit in the driver's cache has no log, which would hide a defect.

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
