"""8-bit integer weights."""
