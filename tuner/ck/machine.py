"""Which GPU the times are from. ckProfiler does not say, so rocminfo or the user must."""

import re
from dataclasses import dataclass

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Device
from gemmtune.tuner.ck.profiler import execute
from gemmtune.tuner.shapes.document import Document

EXAMPLE = "AMD Instinct MI300X,gfx942,304"
_WAY_OUT = f"name the GPU with --device, such as '{EXAMPLE}'"
_ARCH = r"gfx[0-9a-f]{3,4}"
_FIELD = re.compile(r"\b(Marketing Name|Vendor Name|Name|Compute Unit):(.{0,200})")
_DRIVER = re.compile(r"ROCk module version ([\w.+-]{1,40}) is loaded")


@dataclass(frozen=True)
class Machine:
    device: Device
    driver: str


def parse_device(text: str) -> Device:
    parts = re.fullmatch(rf"(.{{1,200}}),\s*({_ARCH})\s*,\s*([1-9]\d{{0,3}})", text.strip())
    if not (parts and parts[1].isprintable()):
        raise InputError(f"a device is NAME,ARCH,COMPUTE_UNITS, such as '{EXAMPLE}', not {text!r}")
    return Device(parts[1].strip(), parts[2], int(parts[3]))


def here(device: Device | None) -> Machine:
    try:
        text = execute(["rocminfo"]).stdout
    except OSError as error:
        if device is None:
            raise InputError(f"cannot run rocminfo: {error.strerror}; {_WAY_OUT}") from None
        text = ""
    return described(Document("this machine", text), device)


def described(document: Document, device: Device | None) -> Machine:
    """From rocminfo's output anywhere in the text. A `device` that the user names wins."""
    gpus = [device] if device else _gpus(document.text)
    if len(gpus) != 1:
        kinds = "; ".join(f"{each.name},{each.arch},{each.sm_count}" for each in gpus)
        cause = f"rocminfo lists several kinds of GPU ({kinds})" if gpus else "no output of rocminfo names a GPU"
        raise document.error(f"{cause}; {_WAY_OUT}")
    driver = _DRIVER.search(document.text)
    return Machine(gpus[0], driver[1] if driver else "unknown")


def _gpus(text: str) -> list[Device]:
    """An agent gives its name, its marketing name and its compute units, in that order. A CPU is an agent too."""
    found, arch, name = set(), "", ""
    for field, padded in _FIELD.findall(text):
        value = " ".join(padded.split())
        if field == "Name":
            arch, name = value, ""
        elif field == "Marketing Name":
            name = value
        elif field == "Compute Unit" and re.fullmatch(_ARCH, arch) and re.fullmatch(r"\d{1,4}", value):
            found.add(Device(name or arch, arch, int(value)))
    return sorted(found)
