"""4-bit floating-point weights: MXFP4 and NVFP4."""
