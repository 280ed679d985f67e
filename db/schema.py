"""The tables. Times are in UTC. A change here needs a migration, and a new REVISION."""

import sqlalchemy as sa

REVISION = "0001"
VERSION_TABLE = "gemmtune_version"

metadata = sa.MetaData()


def _id() -> sa.Column[int]:
    return sa.Column("id", sa.Integer, primary_key=True)


def _required(kind: type[sa.types.TypeEngine[int]] | type[sa.Text], *names: str) -> list[sa.Column[object]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _reference(name: str, primary_key: bool = False) -> sa.Column[int]:
    return sa.Column(f"{name}_id", sa.Integer, sa.ForeignKey(f"{name}s.id"), nullable=False, primary_key=primary_key)


devices = sa.Table(
    "devices",
    metadata,
    _id(),
    *_required(sa.Text, "name", "arch"),
    *_required(sa.Integer, "sm_count"),
    sa.UniqueConstraint("name", "arch", "sm_count", name="one_device"),
)

environments = sa.Table(
    "environments",
    metadata,
    _id(),
    _reference("device"),
    *_required(sa.Text, "driver", "compiler", "torch"),
    sa.UniqueConstraint("device_id", "driver", "compiler", "torch", name="one_environment"),
)

# `fields` is the whole key as JSON, so that a new operation needs no new column.
keys = sa.Table(
    "keys",
    metadata,
    _id(),
    *_required(sa.Integer, "n", "k"),
    *_required(sa.Text, "op", "fields"),
    sa.UniqueConstraint("n", "k", "op", "fields", name="one_key"),
)

runs = sa.Table(
    "runs",
    metadata,
    _id(),
    *_required(sa.Text, "uuid"),
    sa.Column("started_at", sa.DateTime, nullable=False),
    sa.UniqueConstraint("uuid", name="one_run"),
)

# Append-only.
measurements = sa.Table(
    "measurements",
    metadata,
    _id(),
    *map(_reference, ("run", "environment", "key")),
    *_required(sa.Integer, "m", "kbatch"),
    *_required(sa.Text, "instance", "source", "stage"),
    sa.Column("samples_us", sa.JSON, nullable=False),
    *(sa.Column(name, sa.Double) for name in ("time_us", "anchor_us", "error")),
    sa.Column("failure", sa.Text),
    sa.Index("measurements_of_key", "key_id", "environment_id"),
)

# One run's choice of rows for one key. It is pending until that run or a later one accepts or rejects it.
selections = sa.Table(
    "selections",
    metadata,
    _id(),
    *map(_reference, ("run", "environment", "key")),
    sa.Column("accepted_by", sa.Text),  # a run's uuid
    sa.Column("accepted_at", sa.DateTime),
    sa.Column("rejected_at", sa.DateTime),
    sa.Index("selections_of_key", "key_id", "environment_id"),
)

selection_rows = sa.Table(
    "selection_rows",
    metadata,
    _reference("selection", primary_key=True),
    sa.Column("m_min", sa.Integer, primary_key=True),
    sa.Column("m_max", sa.Integer),
    *_required(sa.Integer, "kbatch"),
    *_required(sa.Text, "instance", "source"),
    sa.Column("measured_m", sa.Integer),
    *(sa.Column(name, sa.Double) for name in ("time_us", "low_us", "high_us", "fallback_us", "anchor_us")),
)

# The selection in force for each key and device. Queries start here, so they do not slow down as history grows.
accepted = sa.Table(
    "accepted",
    metadata,
    _reference("key", primary_key=True),
    _reference("device", primary_key=True),
    _reference("selection"),
)
