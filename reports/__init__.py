"""Tables, written for other programs."""

from gemmtune.reports.exporters import export

__all__ = ["export"]
