"""Native vector kernels for packed weights on a CPU, and tiled torch operations for the rest, on any device."""
