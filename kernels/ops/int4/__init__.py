"""16-bit activations times 4-bit weights."""
