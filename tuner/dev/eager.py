"""The host's time for an eager call of each operation, beside torch's: python -m gemmtune.tuner.dev.eager"""

import statistics
from collections.abc import Callable, Mapping

import torch

from gemmtune import kernels
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.core.table import Entry, Row, Table
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.measure.bench import host_times

SIDE, ROWS, ROUNDS = 4096, 16, 45
# For each key, a config without scratch for M = ROWS, and one with scratch for larger M.
CONFIGS = {
    Int4Key(SIDE, SIDE): (Config("hopper-16x64x128-w1x2-s8", 2), Config("hopper-32x128x256-w2x1-s4-stream", 8)),
    BatchedKey(32, 16384, batch=8, transpose_b=True): (
        Config("ampere-16x64x64-w1-s8"),
        Config("ampere-32x64x64-w1-s8", 8),
    ),
}


def calls(device: torch.device) -> Mapping[str, Callable[[], object]]:
    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=torch.float16)

    x, dense, a, b = randn(ROWS, SIDE), randn(SIDE, SIDE), randn(8, ROWS, 16384), randn(8, 32, 16384).mT
    int4, int8, experts = kernels.quantize_int4(dense), kernels.quantize_int8(dense), randn(8, SIDE, SIDE)
    stacked, counts = kernels.quantize_int4(experts), torch.full((8,), ROWS // 8, device=device)
    xs, ws = [randn(ROWS, SIDE) for _ in range(4)], [kernels.quantize_int4(each) for each in experts[:4]]
    p, q = (torch.randint(-8, 8, (rows, SIDE), device=device, dtype=torch.int8) for rows in (32, SIDE))
    packed_p, packed_q, q_columns = kernels.pack_int4x4(p), kernels.pack_int4x4(q), q.T
    more_x, more_a, untuned_b = randn(2 * ROWS, SIDE), randn(8, 2 * ROWS, 16384), b.contiguous()
    torch_w = torch._convert_weight_to_int4pack(torch.zeros(SIDE, SIDE // 2, device=device, dtype=torch.uint8), 8)
    torch_x, torch_scales = x.bfloat16(), randn(SIDE // 128, SIDE, 2).bfloat16()
    return {
        "int4_gemm": lambda: kernels.int4_gemm(x, int4),
        "int4_gemm, with scratch": lambda: kernels.int4_gemm(more_x, int4),
        "int8_gemm": lambda: kernels.int8_gemm(x, int8),
        "grouped_gemm, stacked": lambda: kernels.grouped_gemm(x, stacked, counts),
        "batched_gemm": lambda: kernels.batched_gemm(a, b),
        "batched_gemm, with scratch": lambda: kernels.batched_gemm(more_a, b),
        "batched_gemm, through torch.bmm": lambda: kernels.batched_gemm(a, untuned_b),
        "int4x4_gemm": lambda: kernels.int4x4_gemm(packed_p, packed_q),
        "grouped_gemm, a list of four": lambda: kernels.grouped_gemm(xs, ws),
        "a loop of four int4_gemm": lambda: [kernels.int4_gemm(*pair) for pair in zip(xs, ws, strict=True)],
        "torch's int4": lambda: torch._weight_int4pack_mm(torch_x, torch_w, 128, torch_scales),
        "torch.mm": lambda: torch.mm(x, dense),
        "torch.bmm": lambda: torch.bmm(a, b),
        "torch._int_mm": lambda: torch._int_mm(p, q_columns),
    }


def main() -> None:
    named = calls(device := devices.find_device("cuda"))
    rows = {key: [Row(1, ROWS, few, ""), Row(ROWS + 1, None, more, "")] for key, (few, more) in CONFIGS.items()}
    table = Table(Entry(devices.environment(device), *each) for each in rows.items())
    dispatcher.current = dispatcher.Dispatcher(table)
    medians = [statistics.median(each) for each in host_times(list(named.values()), device, ROUNDS)]
    for name, median in zip(named, medians, strict=True):
        print(f"{name:32} {median:5.1f} us  {median / medians[0]:.2f}x")


if __name__ == "__main__":
    main()
