"""Weights that are not packed, and so have a decoder and nothing else."""
