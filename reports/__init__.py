"""Tables written for other programs, and reports on them for people."""

from gemmtune.reports.diffs import diff
from gemmtune.reports.exporters import export
from gemmtune.reports.page.render import report

__all__ = ["diff", "export", "report"]
