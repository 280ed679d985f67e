"""Numbers, truth values and type names, as people and programs spell them."""

import re
from decimal import Decimal

from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.registry import DECLARED, field_types
from gemmtune.tuner.shapes.counted import Stated

MAX_COUNT = 10**18
_NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d{0,30})?|\.\d{1,30})([eE][+-]?\d{1,3})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'_ \u00a0\u2009\u2019\u202f])\d{3}(?:\1\d{3})*(?!\1)([.,]\d+)?")
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0"), False
)
_TRANSPOSES = {"n": False, "t": True, "c": True}
_DTYPES = dict.fromkeys(("fp16", "f16", "float16", "half"), "fp16") | dict.fromkeys(("bf16", "bfloat16"), "bf16")
_OTHER_DTYPE = re.compile(r"(u?int|[iu]|fp?|float|bf|[tx]f)(4|6|8|32|64)(_?[a-z]\w*)?|float|double")


def number(name: str, text: str, comma_separated: bool = True) -> Decimal:
    """Commas between the cells settle that the decimal mark is a point. Elsewhere 1.024 can be read two ways."""
    plain = text
    if grouped := _GROUPED.fullmatch(text):
        mark = grouped[1]
        alone = mark in ".," and text.count(mark) == 1 and not grouped[2]
        if alone and not comma_separated:
            raise InputError(f"{name} is {text!r}, where {mark!r} may mark thousands or decimals; write plain digits")
        if not (alone and mark == "."):
            plain = text.replace(mark, "")
    if not comma_separated:
        plain = plain.replace(",", ".")
    if not _NUMBER.fullmatch(plain):
        raise InputError(f"{name} is {quoted(text)}; write a number")
    return Decimal(plain)


def whole(name: str, text: str, comma_separated: bool = True, low: int = 1, high: int = MAX_M) -> int:
    if text.isdecimal() and len(text) < 20 and low <= int(text) <= high:
        return int(text)
    value = number(name, text, comma_separated)
    if not low <= value <= high or value != int(value):
        raise InputError(f"{name} is {quoted(text)}; it must be a whole number from {low} to {high}")
    if int(value.as_tuple().exponent) > 0:  # A spreadsheet shows 4096 as 4.10E+03.
        raise InputError(f"{name} is {text!r}, which may have been rounded; write all its digits")
    return int(value)


def weight(name: str, text: str, comma_separated: bool = True) -> int | float:
    value = number(name, text, comma_separated)
    if not 0 <= value <= MAX_COUNT:
        raise InputError(f"{name} is {quoted(text)}; it must be from 0 to {MAX_COUNT:.0e}")
    return int(value) if value == int(value) else float(value)


def truth(name: str, text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise InputError(f"{name} is {quoted(text)}; write True or False")
    return _TRUTHS[text.lower()]


def dtype(text: str, strict: bool = False) -> Stated:
    """Nothing for a type that int4's activations cannot have: such a GEMM gives only its shape."""
    name = text.lower().removeprefix("torch.").removesuffix("_r")
    if name in _DTYPES:
        return (("dtype", _DTYPES[name]),)
    if strict and not _OTHER_DTYPE.fullmatch(name):
        raise InputError(f"dtype is {quoted(text)}; write fp16 or bf16")
    return ()


def transposes(blas_a: str, blas_b: str) -> Stated:
    """BLAS is column-major, so its A is our b."""
    for name, text in (("transA", blas_a), ("transB", blas_b)):
        if text.lower() not in _TRANSPOSES:
            raise InputError(f"{name} is {quoted(text)}; write N or T")
    return ("transpose_a", _TRANSPOSES[blas_b.lower()]), ("transpose_b", _TRANSPOSES[blas_a.lower()])


def field(op: str, name: str, text: str, comma_separated: bool = True) -> Stated:
    """Any field of a key. Only a @tunable kernel's own words depend on their case."""
    if name == "dtype":
        return dtype(text, strict=True)
    kind, text = field_types(op)[name], text if op in DECLARED else text.lower()
    value = truth(name, text) if kind is bool else whole(name, text, comma_separated, low=-1) if kind is int else text
    return ((name, value),)


def quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:40]}...") if text else "empty"
