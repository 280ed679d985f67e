"""Whether a row's measurement still holds, and whether a rule keeps its M from being tuned."""

from gemmtune.db.rules import Forget, Hold, Rules, StoredRule
from gemmtune.kernels.core.problem import Environment, Key, Problem
from gemmtune.kernels.core.table import Entry, Row
from gemmtune.kernels.dispatch import catalog


def why_stale(entry: Entry, row: Row, now: Environment) -> str | None:
    """Why a row's measurement says nothing about today, if so."""
    return _why_stale(entry.key, entry.environment, row, now)


def barring_rule(rules: Rules, problem: Problem[Key], now: Environment) -> StoredRule | None:
    """A hold lapses just when the rows that were rolled back would have gone stale."""
    for each in rules.on(problem.key, now.device):
        if isinstance(rule := each.rule, Forget):
            return each
        if isinstance(rule, Hold):
            for row in (row for row in rule.rows if row.covers(problem.m)):
                if not _why_stale(problem.key, rule.environment, row, now):
                    return each
    return None


def _why_stale(key: Key, then: Environment, row: Row, now: Environment) -> str | None:
    if row.timing is None or then.device != now.device:
        return "not tuned yet"
    for part in ("driver", "compiler", "torch"):
        if (old := getattr(then, part)) != (new := getattr(now, part)):
            return f"{part} changed from {old} to {new}"
    if catalog.why_not(row.config, key, now.device):
        return "its instance no longer runs"
    return "kernel source changed" if row.source != catalog.source_hash(key, row.config) else None
