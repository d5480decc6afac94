"""Alembic's entry point, which runs the migrations on the connection in its configuration."""

from alembic import context

from agent.db.models import Base

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Base.metadata,
    render_as_batch=True,
)
with context.begin_transaction():
    context.run_migrations()
