"""Tiled torch operations with a real K split. They run on any torch device."""
