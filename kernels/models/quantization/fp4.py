"""The methods that write only FP4 weights: gpt-oss's, and ModelOpt's NVFP4."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from gemmtune.kernels.models.quantization.scheme import (
    FP4_SCHEMES,
    WAY_OUT,
    Layout,
    NoKernelError,
    Quantization,
    Scheme,
)


class GptOss(Quantization, kw_only=True):
    """The method "mxfp4", which quantises the routed experts and nothing else."""

    modules_to_not_convert: tuple[str, ...] = ()

    @property
    def usual(self) -> Scheme:
        return FP4_SCHEMES["mxfp4"]

    def scheme_of(self, names: Sequence[str]) -> Scheme | None:
        is_expert = any("experts" in name.split(".") for name in names)
        return self.usual if is_expert and not _is_within(self.modules_to_not_convert, names) else None

    def layout(self) -> Layout:
        return "gpt-oss"


class ModelOpt(Quantization, kw_only=True):
    quant_algo: str
    group_size: int = 16
    ignore: tuple[str, ...] = ()  # in config.json
    exclude_modules: tuple[str, ...] = ()  # in hf_quant_config.json

    @property
    def usual(self) -> Scheme:
        if self.quant_algo.upper() not in ("NVFP4", "W4A16_NVFP4"):
            raise NoKernelError(f"there is no kernel for quant_algo {self.quant_algo!r}; {WAY_OUT}")
        if self.group_size != (scheme := FP4_SCHEMES["nvfp4"]).group_size:
            raise NoKernelError(f"there is no kernel for NVFP4 in groups of {self.group_size}; {WAY_OUT}")
        return scheme

    @property
    def unserved_activations(self) -> str | None:
        return "FP4" if self.quant_algo.upper() == "NVFP4" else None

    def scheme_of(self, names: Sequence[str]) -> Scheme | None:
        return None if _is_within((*self.ignore, *self.exclude_modules), names) else self.usual

    def layout(self) -> Layout:
        return "modelopt"


def _is_within(patterns: Iterable[str], names: Sequence[str]) -> bool:
    """Whether a layer is, or lies in, a module whose name ends in one of these shell patterns."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns for name in names)
