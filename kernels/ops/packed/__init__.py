"""What 4-bit and 8-bit weights share: the key, the packed layout and the call."""
