"""4-bit integer weights."""
