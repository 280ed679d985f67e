"""The record of every measurement and chosen row, and queries on it."""

from gemmtune.db.query import BestConfig, best_config, measurements

__all__ = ["BestConfig", "best_config", "measurements"]
