"""Compiles, checks and times configs."""
