"""Tunes Composable Kernel's gemm_b_scale through ckProfiler. Nothing here imports torch."""
