"""The kernel families that operations share. Each operation says how its operands reach them."""
