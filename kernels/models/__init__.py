"""From a model or its quantised checkpoint to layers that call `int4_gemm`."""
