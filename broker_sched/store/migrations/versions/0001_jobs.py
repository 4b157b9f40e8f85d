"""Jobs, their failed attempts, and the outbox."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.create_table(
        "facts",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
    )
    op.create_table(
        "jobs",
        sa.Column("seq", serial, primary_key=True),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("task", sa.Text),
        sa.Column("queue", sa.Text, nullable=False),
        sa.Column("priority", sa.Integer),
        sa.Column("generation", sa.Integer, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("phase", sa.BigInteger, nullable=False),
        sa.Column("submitted_at", sa.Double, nullable=False),
        *(sa.Column(f"{t}_at", sa.Double) for t in ("picked", "started", "finished", "retry")),
        *(sa.Column(name, sa.Text) for name in ("worker", "reason", "error_type")),
        *(
            sa.Column(name, sa.LargeBinary)
            for name in ("progress", "error", "properties", "result", "body")
        ),
    )
    op.create_index("jobs_by_id", "jobs", ["id"], unique=True)
    op.create_index("jobs_by_state", "jobs", ["state", "seq"])
    ended = sa.text("finished_at IS NOT NULL")
    op.create_index(
        "jobs_by_end", "jobs", ["state", "finished_at"], sqlite_where=ended, postgresql_where=ended
    )
    op.create_table(
        "failed_attempts",
        sa.Column("job_id", sa.Text, primary_key=True),
        sa.Column("generation", sa.Integer, primary_key=True),
        sa.Column("attempt", sa.Integer, primary_key=True),
        sa.Column("worker", sa.Text),
        *(sa.Column(f"{t}_at", sa.Double) for t in ("picked", "started", "finished")),
        sa.Column("reason", sa.Text),
        sa.Column("error", sa.LargeBinary),
    )
    op.create_table(
        "outbox",
        sa.Column("seq", serial, primary_key=True),
        sa.Column("exchange", sa.Text, nullable=False),
        sa.Column("routing_key", sa.LargeBinary, nullable=False),
        sa.Column("best_effort", sa.Boolean, nullable=False),
        sa.Column("properties", sa.LargeBinary, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
