"""Triton, for ROCm and as a last resort. It takes only int4 weights."""
