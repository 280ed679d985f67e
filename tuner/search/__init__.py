"""Decides which configs to measure."""
