"""Dequantises a panel of the weights at a time, for cuBLAS to multiply."""
