"""The public functions, one folder for each operation. Importing this registers their custom ops with torch."""

import gemmtune.kernels.ops.batched.gemm
import gemmtune.kernels.ops.dense.gemm
import gemmtune.kernels.ops.gated.gemm
import gemmtune.kernels.ops.grouped.gemm
import gemmtune.kernels.ops.int4x4.gemm
import gemmtune.kernels.ops.moe.layer  # noqa: F401
