"""What a serving process needs: packing, the kernels and the dispatcher."""

from importlib import import_module
from typing import TYPE_CHECKING

from gemmtune.kernels.core.problem import Config

if TYPE_CHECKING:
    from gemmtune.kernels.dispatch.dispatcher import load_table
    from gemmtune.kernels.dispatch.warmup import warmup
    from gemmtune.kernels.formats.int4.packing import Int4Weight, pack_int4, quantize_int4
    from gemmtune.kernels.formats.int8.packing import Int8Weight, pack_int8, quantize_int8
    from gemmtune.kernels.models.linear import Int4Linear
    from gemmtune.kernels.models.loading import load_checkpoint
    from gemmtune.kernels.models.swap import swap_linears
    from gemmtune.kernels.ops.batched.gemm import batched_gemm
    from gemmtune.kernels.ops.grouped.gemm import grouped_gemm
    from gemmtune.kernels.ops.int4.gemm import int4_gemm
    from gemmtune.kernels.ops.int4x4.gemm import int4x4_gemm
    from gemmtune.kernels.ops.int4x4.nibbles import pack_int4x4
    from gemmtune.kernels.ops.int8.gemm import int8_gemm

__all__ = [
    "Config",
    "Int4Linear",
    "Int4Weight",
    "Int8Weight",
    "batched_gemm",
    "grouped_gemm",
    "int4_gemm",
    "int4x4_gemm",
    "int8_gemm",
    "load_checkpoint",
    "load_table",
    "pack_int4",
    "pack_int4x4",
    "pack_int8",
    "quantize_int4",
    "quantize_int8",
    "swap_linears",
    "warmup",
]

# Loaded on first use, so that querying and exporting never import torch.
_HOMES = {
    "Int4Linear": "models.linear",
    "Int4Weight": "formats.int4.packing",
    "Int8Weight": "formats.int8.packing",
    "batched_gemm": "ops.batched.gemm",
    "grouped_gemm": "ops.grouped.gemm",
    "int4_gemm": "ops.int4.gemm",
    "int4x4_gemm": "ops.int4x4.gemm",
    "int8_gemm": "ops.int8.gemm",
    "load_checkpoint": "models.loading",
    "load_table": "dispatch.dispatcher",
    "pack_int4": "formats.int4.packing",
    "pack_int4x4": "ops.int4x4.nibbles",
    "pack_int8": "formats.int8.packing",
    "quantize_int4": "formats.int4.packing",
    "quantize_int8": "formats.int8.packing",
    "swap_linears": "models.swap",
    "warmup": "dispatch.warmup",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
