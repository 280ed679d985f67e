"""16-bit activations times packed weights of any format."""
