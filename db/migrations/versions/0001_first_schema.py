"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "devices",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("arch", sa.Text, nullable=False),
        sa.Column("sm_count", sa.Integer, nullable=False),
        sa.UniqueConstraint("name", "arch", "sm_count", name="one_device"),
    )
    op.create_table(
        "environments",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("device_id", sa.Integer, sa.ForeignKey("devices.id"), nullable=False),
        sa.Column("driver", sa.Text, nullable=False),
        sa.Column("compiler", sa.Text, nullable=False),
        sa.Column("torch", sa.Text, nullable=False),
        sa.UniqueConstraint("device_id", "driver", "compiler", "torch", name="one_environment"),
    )
    op.create_table(
        "keys",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("n", sa.Integer, nullable=False),
        sa.Column("k", sa.Integer, nullable=False),
        sa.Column("op", sa.Text, nullable=False),
        sa.Column("fields", sa.Text, nullable=False),
        sa.UniqueConstraint("n", "k", "op", "fields", name="one_key"),
    )
    op.create_table(
        "runs",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("uuid", sa.Text, nullable=False),
        sa.Column("started_at", sa.DateTime, nullable=False),
        sa.UniqueConstraint("uuid", name="one_run"),
    )
    op.create_table(
        "measurements",
        *_identity(),
        sa.Column("m", sa.Integer, nullable=False),
        *_config(),
        sa.Column("stage", sa.Text, nullable=False),
        sa.Column("samples_us", sa.JSON, nullable=False),
        sa.Column("time_us", sa.Double),
        sa.Column("anchor_us", sa.Double),
        sa.Column("error", sa.Double),
        sa.Column("failure", sa.Text),
    )
    op.create_index("measurements_of_key", "measurements", ["key_id", "environment_id"])
    op.create_table(
        "selections",
        *_identity(),
        sa.Column("accepted_by", sa.Text),
        sa.Column("accepted_at", sa.DateTime),
        sa.Column("rejected_at", sa.DateTime),
    )
    op.create_index("selections_of_key", "selections", ["key_id", "environment_id"])
    op.create_table(
        "selection_rows",
        sa.Column("selection_id", sa.Integer, sa.ForeignKey("selections.id"), primary_key=True),
        sa.Column("m_min", sa.Integer, primary_key=True),
        sa.Column("m_max", sa.Integer),
        *_config(),
        sa.Column("measured_m", sa.Integer),
        *(sa.Column(name, sa.Double) for name in ("time_us", "low_us", "high_us", "fallback_us", "anchor_us")),
    )
    op.create_table(
        "accepted",
        sa.Column("key_id", sa.Integer, sa.ForeignKey("keys.id"), primary_key=True),
        sa.Column("device_id", sa.Integer, sa.ForeignKey("devices.id"), primary_key=True),
        sa.Column("selection_id", sa.Integer, sa.ForeignKey("selections.id"), nullable=False),
    )


def _identity() -> list[sa.schema.SchemaItem]:
    return [
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("run_id", sa.Integer, sa.ForeignKey("runs.id"), nullable=False),
        sa.Column("environment_id", sa.Integer, sa.ForeignKey("environments.id"), nullable=False),
        sa.Column("key_id", sa.Integer, sa.ForeignKey("keys.id"), nullable=False),
    ]


def _config() -> list[sa.schema.SchemaItem]:
    return [
        sa.Column("kbatch", sa.Integer, nullable=False),
        sa.Column("instance", sa.Text, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
    ]
