"""Keys are stored without their defaults, verdicts become a log of decisions, and rules are added."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

# As they were released, whatever the classes say today.
_PACKED = {"dtype": "fp16", "group_size": 128, "zero_points": False}
DEFAULTS: dict[str, dict[str, object]] = {
    "int4": _PACKED,
    "int8": _PACKED | {"group_size": -1},
    "grouped": _PACKED | {"bits": 4, "experts": 1, "groups": ""},
    "batched": {"dtype": "fp16", "batch": 1, "transpose_a": False, "transpose_b": False},
}

# The rows in force come last, even if a merge from a machine with a fast clock gave others a later time.
# A rejection did not say whether the rows were slow or wrong, so it counts as a fault, which cannot be accepted.
_DECISIONS = """
INSERT INTO decisions
  (run_id, key_id, device_id, decided_at, verdict, reasons, proposal_id, chosen_id, result_id, is_merged)
SELECT coalesce(r.id, s.run_id), s.key_id, e.device_id, s.{at}, '{verdict}', '{reasons}', s.id, s.id, s.id, false
FROM selections s
JOIN environments e ON e.id = s.environment_id
LEFT JOIN runs r ON r.uuid = s.accepted_by
WHERE s.{at} IS NOT NULL
ORDER BY s.id IN (SELECT selection_id FROM accepted), s.{at}, s.id
"""
_BASES_OF_PENDING = """
UPDATE selections SET base_id = (
  SELECT a.selection_id FROM accepted a JOIN environments e ON e.device_id = a.device_id
  WHERE a.key_id = selections.key_id AND e.id = selections.environment_id AND a.selection_id < selections.id
) WHERE id NOT IN (SELECT proposal_id FROM decisions)
"""


def upgrade() -> None:
    _leave_out_defaults()
    op.add_column("runs", sa.Column("command", sa.Text))
    op.add_column("runs", sa.Column("unfinished", sa.Text))
    _create_tables()
    op.execute(_DECISIONS.format(at="accepted_at", verdict="accepted", reasons="[]"))
    op.execute(_DECISIONS.format(at="rejected_at", verdict="fault", reasons='["an earlier release kept no reason"]'))
    with op.batch_alter_table("selections") as selections:
        selections.add_column(_selection("base"))
        for name in ("accepted_by", "accepted_at", "rejected_at"):
            selections.drop_column(name)
    op.execute(_BASES_OF_PENDING)


def _leave_out_defaults() -> None:
    connection, keys = op.get_bind(), sa.table("keys", sa.column("id"), sa.column("op"), sa.column("fields"))
    for number, operation, text in connection.execute(sa.select(keys)).all():
        defaults = DEFAULTS.get(operation, {})
        identity = {name: value for name, value in json.loads(text).items() if defaults.get(name) != value}
        connection.execute(keys.update().where(keys.c.id == number).values(fields=json.dumps(identity, sort_keys=True)))


def _create_tables() -> None:
    op.create_table(
        "decisions",
        sa.Column("id", sa.Integer, primary_key=True),
        *map(_reference, ("run", "key", "device")),
        sa.Column("decided_at", sa.DateTime, nullable=False),
        sa.Column("verdict", sa.Text, nullable=False),
        sa.Column("reasons", sa.JSON, nullable=False),
        *map(_selection, ("proposal", "chosen", "result")),
        sa.Column("is_merged", sa.Boolean, nullable=False),
    )
    op.create_index("decisions_of_key", "decisions", ["key_id", "device_id"])
    op.create_table(
        "rules",
        sa.Column("id", sa.Integer, primary_key=True),
        _reference("run"),
        sa.Column("uuid", sa.Text, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
        sa.Column("since", sa.DateTime, nullable=False),
        sa.Column("until", sa.DateTime),
        sa.Column("lifted_by", sa.Integer, sa.ForeignKey("runs.id")),
        sa.UniqueConstraint("uuid", name="one_rule"),
    )


def _reference(name: str) -> sa.Column[int]:
    return sa.Column(f"{name}_id", sa.Integer, sa.ForeignKey(f"{name}s.id"), nullable=False)


def _selection(name: str) -> sa.Column[int]:
    return sa.Column(f"{name}_id", sa.Integer, sa.ForeignKey("selections.id", name=f"{name}_is_a_selection"))
