"""The tables. Times are in UTC. A change here needs a migration, and a new REVISION."""

import sqlalchemy as sa

REVISION = "0002"
VERSION_TABLE = "gemmtune_version"

metadata = sa.MetaData()


def _id() -> sa.Column[int]:
    return sa.Column("id", sa.Integer, primary_key=True)


def _required(kind: type[sa.types.TypeEngine[int]] | type[sa.Text], *names: str) -> list[sa.Column[object]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _selection(name: str) -> sa.Column[int]:
    return sa.Column(f"{name}_id", sa.Integer, sa.ForeignKey("selections.id", name=f"{name}_is_a_selection"))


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

# `fields` is the key's identity as JSON, so that neither a new operation nor a new field needs a migration.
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
    sa.Column("command", sa.Text),
    sa.Column("unfinished", sa.Text),  # a digest of what `tune` was asked for, until it is done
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

# One key's rows, which never change. They are pending until a decision names them.
selections = sa.Table(
    "selections",
    metadata,
    _id(),
    *map(_reference, ("run", "environment", "key")),
    _selection("base"),  # what was chosen when their tuning began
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

# Append-only: what became of one key on one device. The last that was accepted here says what is in force.
decisions = sa.Table(
    "decisions",
    metadata,
    _id(),
    *map(_reference, ("run", "key", "device")),
    sa.Column("decided_at", sa.DateTime, nullable=False),
    *_required(sa.Text, "verdict"),
    sa.Column("reasons", sa.JSON, nullable=False),
    _selection("proposal"),
    _selection("chosen"),  # the rows beneath the rules
    _selection("result"),  # and with the rules applied. Null if the entry is out of force
    sa.Column("is_merged", sa.Boolean, nullable=False),  # made in another database
    sa.Index("decisions_of_key", "key_id", "device_id"),
)

# The times are those at which a rule came into force in this database, and left it.
rules = sa.Table(
    "rules",
    metadata,
    _id(),
    _reference("run"),
    *_required(sa.Text, "uuid", "body"),
    sa.Column("since", sa.DateTime, nullable=False),
    sa.Column("until", sa.DateTime),
    sa.Column("lifted_by", sa.Integer, sa.ForeignKey("runs.id")),
    sa.UniqueConstraint("uuid", name="one_rule"),
)

# The selection in force for each key and device. Queries start here, so they do not slow down as history grows.
accepted = sa.Table(
    "accepted",
    metadata,
    _reference("key", primary_key=True),
    _reference("device", primary_key=True),
    _reference("selection"),
)
