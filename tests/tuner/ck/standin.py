"""A stand-in for `ckProfiler gemm_b_scale`, as a function and as a program.

Everything that it prints is SYNTHETIC. The layout of the lines follows CK's source, and the times are made up.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from gemmtune.kernels.families.ck.instances import BY_ID

LATE_LIST = tuple(BY_ID)
LIST_OF_2025 = tuple({2: 0, 14: 6, 15: 6, 27: 26}.get(place, place) for place in range(38))
# By M: the instance, the KBatch and the milliseconds of what wins. All else takes over 1 ms.
WINNERS = {1: (37, 29, 0.04), 16: (8, 4, 0.05), 32: (18, 8, 0.06)}
ERROR_LINES = ("Error: Incorrect results!        out[0] != ref[0]: 1.5 != 2.5", "max err: 1, number of errors: 7")
GPU = "Synthetic MI"
ROCMINFO = f"""\
\x1b[37mROCk module version 6.10.5 is loaded\x1b[0m
Agent 1
  Name:                    Synthetic CPU
  Marketing Name:          Synthetic CPU
  Vendor Name:             CPU
  Compute Unit:            96
Agent 2
  Name:                    gfx942
  Marketing Name:          {GPU}
  Vendor Name:             AMD
  Compute Unit:            304
    ISA 1
      Name:                    amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-
"""


def output(
    m=16, n=8192, k=29696, kbatch=1, *, times=None, wrong=(), listed=LATE_LIST, rotating=512, timed=True, iterations=50
):
    """One run. `times` gives milliseconds by (id, KBatch), and `wrong` lists those that fail verification."""
    if times is None:
        times = {WINNERS[m][:2]: WINNERS[m][2]} if m in WINNERS else {}
    lines = ["Start profiling", f"M:{m}, N:{n}, K:{k}, StrideA:-1, StrideB:-1, StrideC:-1, KBatch:{kbatch}"]
    if rotating:
        lines.append(f"n_warmup:20, n_iter:{iterations}, rotating:{rotating << 20}")
    lines.append("F16_I4_F16 MK_NK_MN K_128")
    for name, rows, columns in (("a_m_k", m, k), ("b_k_n", k, n), ("b1_k_n", k // 128, n), ("c_m_n", m, n)):
        strides = f"1, {rows}" if name.startswith("b") else f"{columns}, 1"
        lines.append(f"{name}: dim 2, lengths {{{rows}, {columns}}}, strides {{{strides}}}")
    lines += [f"rotating count: {3 if rotating else 1}", f"found {len(listed)} instances"]
    results = []
    for instance in map(BY_ID.get, listed):
        for split in (kbatch,) if kbatch > 0 else (1, 2, 4, 8, 16, 19, 32, 38):
            if not _is_supported(instance, n, k, split):
                lines.append(f"{instance.type_string} does not support this problem")
                continue
            ms = float(times.get((instance.id, split), 1 + instance.id / 100 + split / 1000) if timed else 0)
            rates = f"{2e-9 * m * n * k / ms:g} TFlops, {5e-7 * n * k / ms:g}" if ms else "inf TFlops, inf"
            lines += ERROR_LINES * ((instance.id, split) in wrong)
            lines += ["RotatingMemWrapper: { size_a: 1, size_b: 2, rotating_count: 3}"] * bool(rotating)
            lines.append(f"Perf: {ms:10g} ms, {rates} GB/s, {instance.type_string}, KBatch {split}")
            results += [(ms, f"{split} : {ms:g} ms, {rates} GB/s, {instance.type_string}")] * (ms > 0)
    _, best = min(results, default=(0, "0 : 0 ms, 0 TFlops, 0 GB/s, "))
    problem = f"M = {m} N = {n} K = {k} StrideA = {k} StrideB = {k} StrideC = {n}"
    lines.append(f"Best Perf for datatype = f16 ALayout =  RowMajor BLayout =  ColumnMajor {problem} KBatch = {best}")
    return "\n".join(lines) + "\n"


def _is_supported(instance, n, k, kbatch):
    """CK's own check, which knows nothing of the scales."""
    steps, rest = divmod(k, kbatch * instance.block_k)
    return not rest and steps >= instance.pipeline and n % instance.c_vector == 0


def main(arguments):
    """STANDIN holds JSON: `wrong`, `crash_at` or `interrupt_at` an M. Each call is noted in calls.txt."""
    settings = json.loads(os.environ.get("STANDIN", "{}"))
    with Path("calls.txt").open("a") as calls:
        print(*arguments, file=calls)
    assert (arguments[:4], len(arguments)) == (["gemm_b_scale", "8", "1", "1"], 18)
    verify, _, _, timed, m, n, k, _, _, _, kbatch, _, iterations, rotating = map(int, arguments[4:])
    if m == settings.get("crash_at"):
        print("Memory access fault by GPU node-2", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if m == settings.get("interrupt_at"):
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(30)  # It is killed long before.
    wrong = [tuple(each) for each in settings.get("wrong", ())] if verify else ()
    lines = output(m, n, k, kbatch, wrong=wrong, rotating=rotating, timed=timed, iterations=iterations).splitlines()
    for line in lines:
        print(line, file=sys.stderr if line in ERROR_LINES else sys.stdout, flush=True)
    return int(ERROR_LINES[0] in lines)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
