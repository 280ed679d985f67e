"""E4M3 activations for any operation on the hopper main loop."""

from collections.abc import Sequence

import torch

from gemmtune.kernels.core.keys.dense import TILE_K
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.core.weight_format import WeightFormat
from gemmtune.kernels.cuda.auxiliary import AuxiliaryKernel
from gemmtune.kernels.cuda.compiler import included
from gemmtune.kernels.cuda.launch_spec import Int64, Pointer, Struct
from gemmtune.kernels.families.binding import Binding, MainLoop, Matrix, WeightTile
from gemmtune.kernels.families.hopper import instances as hopper
from gemmtune.kernels.families.instance import K, Kernels, Operands
from gemmtune.kernels.families.strides import Layout, as_rows, row_stride
from gemmtune.kernels.formats.fp8 import rows


class Fp8Binding(Binding[K]):
    """Goes before an operation's binding among a class's bases. Quantising is the layout that it asks of x."""

    mmas = {"hopper": included("Fp8Wgmma<Decoder>", "fp8_wgmma.cuh")}  # noqa: RUF012
    accumulators = 2

    def kernels(self, format: WeightFormat, largest: K) -> Kernels:
        assert format.fp8_decoder, "the key refuses such a format"
        self.decoder = format.fp8_decoder
        return Kernels(hopper.family(self, largest), needs="fp8 activations need a Hopper GPU, such as an H100")

    def tile(self, key: K) -> WeightTile:
        return super().tile(key)._replace(token_bytes=TILE_K)  # type: ignore[safe-super]

    def layouts(self, key: K) -> Sequence[Layout | None]:
        return _quantized, *super().layouts(key)[1:]  # type: ignore[safe-super]

    def auxiliaries(self, key: K) -> Sequence[AuxiliaryKernel]:
        return [rows.quantizer(str(key.fields["dtype"]))]

    def argument(self, problem: Problem[K], operands: Operands, loop: MainLoop) -> Struct:
        def with_scales(x: Matrix) -> Struct:
            """As fp8_wgmma.cuh declares it."""
            place: Struct = {"rows": Pointer(x.operand), "row_bytes": Int64(x.stride_bytes), "count": x.lines}
            return {"map": loop.activations(x), **place}

        return super().argument(problem, operands, loop._replace(activations=with_scales))  # type: ignore[safe-super]


def _quantized(x: torch.Tensor) -> torch.Tensor:
    return rows.quantize(own := as_rows(x), row_stride(own))
