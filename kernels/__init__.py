"""What a serving process needs: packing, the kernels and the dispatcher."""

from importlib import import_module
from typing import TYPE_CHECKING

from gemmtune.kernels.problem import Config

if TYPE_CHECKING:
    from gemmtune.kernels.dispatch import load_table
    from gemmtune.kernels.int4.gemm import int4_gemm, warmup
    from gemmtune.kernels.int4.packing import Int4Weight, pack_int4, quantize_int4
    from gemmtune.kernels.models.linear import Int4Linear
    from gemmtune.kernels.models.loading import load_checkpoint
    from gemmtune.kernels.models.swap import swap_linears

__all__ = [
    "Config",
    "Int4Linear",
    "Int4Weight",
    "int4_gemm",
    "load_checkpoint",
    "load_table",
    "pack_int4",
    "quantize_int4",
    "swap_linears",
    "warmup",
]

# Loaded on first use, so that querying and exporting never import torch.
_HOMES = {
    "Int4Linear": "models.linear",
    "Int4Weight": "int4.packing",
    "int4_gemm": "int4.gemm",
    "load_checkpoint": "models.loading",
    "load_table": "dispatch",
    "pack_int4": "int4.packing",
    "quantize_int4": "int4.packing",
    "swap_linears": "models.swap",
    "warmup": "int4.gemm",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
