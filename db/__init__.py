"""The record of every measurement and chosen row, and queries on it."""

from gemmtune.db.frames import measurements, winners
from gemmtune.db.query import BestConfig, best_config

__all__ = ["BestConfig", "best_config", "measurements", "winners"]
