"""Composable Kernel's int4 GEMM, which ckProfiler runs. gemmtune stores and exports its results."""
