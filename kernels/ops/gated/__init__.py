"""A gated activation as the epilogue of the gate and up GEMM."""
