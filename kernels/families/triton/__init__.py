"""Triton, for ROCm and as a last resort. It takes only 4-bit weights."""
