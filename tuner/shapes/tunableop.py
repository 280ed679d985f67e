"""PyTorch's TunableOp files, tuned or untuned."""

import re

from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner.shapes.log import Call

_OPERATOR = re.compile(r"Gemm[a-z]{0,20}TunableOp_([a-z0-9]+)", re.IGNORECASE)
_SIGNATURE = re.compile(r"\b([nt]{2})_([^_\s]+)_([^_\s]+)_([^_\s,;\"|]+)(?:_B_([^_\s,;\"|]+))?", re.IGNORECASE)
_START = re.compile(
    r"^\W{0,9}(Validator\W{1,40}\w+_VERSION|\w{0,9}Gemm\w{0,20}TunableOp_\w+\W{1,40}[nt]{2}_)",
    re.IGNORECASE | re.MULTILINE,
)


def recognises(text: str) -> bool:
    return bool(_START.search(text, 0, 100_000))


def parse(line: str) -> Call | None:
    operator, signature = _OPERATOR.search(line), _SIGNATURE.search(line)
    if operator and signature:
        layout, n, m, k, batch = signature.groups("1")
        return Call(m=m, n=n, k=k, batch=batch, dtype=operator[1], transposes=(layout[0], layout[1]))
    if operator or signature:
        raise InputError("expected an operator and its sizes, such as GemmTunableOp_Half_TN,tn_4096_16_4096")
    return None
