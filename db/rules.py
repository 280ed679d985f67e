"""Pins, denials and holds. A rule stands until it is lifted, whatever is tuned or merged meanwhile."""

import fnmatch
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import msgspec
import sqlalchemy as sa

from gemmtune.db import rows, schema
from gemmtune.db.orders import keeps_order
from gemmtune.db.selectors import Selectors, describe
from gemmtune.kernels.core.problem import Config, Device, Environment, FieldValue, Key
from gemmtune.kernels.core.table import Entry, Row, aligned, rejoined


class _Rule(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind", tag=str.lower):
    reason: str = ""


class _OnEntry(_Rule, frozen=True):
    op: str
    key: dict[str, FieldValue]  # its identity
    environment: Environment

    def applies(self, key: Key, device: Device) -> bool:
        return (self.op, self.environment.device, self.key) == (key.op, device, key.identity)

    @property
    def place(self) -> str:
        key = rows.known_key(self.op, json.dumps(self.key))
        return describe(key, self.environment.device) if key else f"{self.op} {self.key}"


class Pin(_OnEntry, frozen=True):
    """This row covers the chosen ones."""

    row: Row

    def over(self, entry: Entry) -> Entry:
        """Its times are shown only beside others from the same software."""
        own = self.row if self.environment == entry.environment else replace(self.row, timing=None)
        return replace(entry, rows=rejoined(top for old, new in aligned(entry.rows, [own]) if (top := new or old)))

    def __str__(self) -> str:
        return f"pin {self.row.config} at {self.row} of {self.place}"


class Deny(_Rule, frozen=True):
    pattern: str  # as a shell's, for the names of instances
    selectors: dict[str, FieldValue]
    is_whole_name: bool = False  # of a device, so that a denial for the NVIDIA L4 spares the NVIDIA L40S

    def applies(self, key: Key, device: Device) -> bool:
        is_spared = self.is_whole_name and device.name != self.selectors["device"]
        return not is_spared and Selectors(self.selectors).matches(key, device)

    def bars(self, config: Config) -> bool:
        return fnmatch.fnmatchcase(config.instance, self.pattern)

    def __str__(self) -> str:
        return f"deny {self.pattern}{Selectors(self.selectors).scope}"


class Forget(_OnEntry, frozen=True):
    """The entry is out of force, and is not tuned."""

    def __str__(self) -> str:
        return f"forget {self.place}"


class Hold(_OnEntry, frozen=True):
    """These rows were rolled back. Tuning their M again, with the same software and kernels, would bring them back."""

    rows: tuple[Row, ...]

    def bars(self, row: Row, environment: Environment) -> bool:
        is_same_cause = environment == self.environment and row.timing is not None
        return is_same_cause and any(own.covers(row.m_min) and own.source == row.source for own in self.rows)

    def __str__(self) -> str:
        software = f"driver {self.environment.driver}, torch {self.environment.torch}"
        return f"hold off the rolled-back rows of {self.place} ({software})"


Rule = Pin | Deny | Forget | Hold
decode = msgspec.json.Decoder(Rule).decode


@dataclass(frozen=True)
class StoredRule:
    id: int
    rule: Rule
    run: str  # that set it
    since: datetime

    def __str__(self) -> str:
        return f"rule {self.id}: {self.rule}" + (f" ({self.rule.reason})" if self.rule.reason else "")


@dataclass(frozen=True)
class Rules:
    """Oldest first."""

    stored: Sequence[StoredRule] = ()

    @classmethod
    def read(cls, connection: sa.Connection, at: datetime | None = None) -> "Rules":
        """Those that stand now, or that stood at that time."""
        table, runs = schema.rules.c, schema.runs.c
        stands: sa.ColumnElement[bool] = table.until.is_(None)
        if at is not None:
            stands = (table.since <= at) & (stands | (table.until > at))
        query = sa.select(table.id, table.body, runs.uuid, table.since).join(schema.runs, runs.id == table.run_id)
        found = connection.execute(query.where(stands).order_by(table.id))
        return cls([StoredRule(number, decode(body), run, since) for number, body, run, since in found])

    def __iter__(self) -> Iterator[StoredRule]:
        return iter(self.stored)

    def on(self, key: Key, device: Device) -> "Rules":
        """The methods below are for the result of this one."""
        return Rules([each for each in self if each.rule.applies(key, device)])

    def of_kind(self, *kinds: type[Rule]) -> "Rules":
        return Rules([each for each in self if isinstance(each.rule, kinds)])

    def denial(self, config: Config) -> StoredRule | None:
        return next((each for each in self if isinstance(each.rule, Deny) and each.rule.bars(config)), None)

    def pin(self, m: int) -> StoredRule | None:
        pins = (each for each in reversed(self.stored) if isinstance(each.rule, Pin) and each.rule.row.covers(m))
        return next(pins, None)

    def holds_off(self, row: Row, environment: Environment) -> bool:
        return any(isinstance(each.rule, Hold) and each.rule.bars(row, environment) for each in self)

    def in_order_of(self, entry: Entry) -> "Rules":
        """Less the pins that wait for a batch-invariant entry to have their order of summation again."""
        return Rules([e for e in self if not isinstance(e.rule, Pin) or keeps_order(entry, e.rule.row.config)])

    def pinned(self, entry: Entry) -> Entry:
        """A later pin covers an earlier one."""
        for pin in (each.rule for each in self.in_order_of(entry) if isinstance(each.rule, Pin)):
            entry = pin.over(entry)
        return entry
