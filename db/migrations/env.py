"""Alembic's entry point. connection.py hands over a connection that is already in a transaction."""

from alembic import context

from gemmtune.db import schema

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=schema.metadata,
    version_table=schema.VERSION_TABLE,
    render_as_batch=True,
)
context.run_migrations()
