"""A batch of 16-bit products of one size."""
