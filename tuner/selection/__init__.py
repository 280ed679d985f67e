"""Picks the winners, and fits the ranges of M to them."""
