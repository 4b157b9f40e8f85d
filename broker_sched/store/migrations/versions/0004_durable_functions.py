"""Journals and signals of durable functions, and runs that forbid a resume.

No table is rewritten, and a server of release 0.1 can go on.
"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("jobs", sa.Column("suspension", sa.LargeBinary()))
    op.add_column("runs", sa.Column("forbids_resume", sa.Boolean()))
    op.create_table(
        "journals",
        sa.Column("seq", _SERIAL, primary_key=True),
        sa.Column("job_id", sa.Text()),
        sa.Column("stretch", sa.Text()),
        sa.Column("generation", sa.Integer(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("restarts", sa.Integer(), nullable=False),
        sa.Column("is_open", sa.Boolean(), nullable=False),
        sa.Column("suspended_at", sa.Double()),
        sa.Column("first", sa.BigInteger(), nullable=False),
        sa.Column("length", sa.BigInteger(), nullable=False),
        sa.Column("cancelled_in", sa.Integer(), nullable=False),
        sa.Column("duplicate_at", sa.Double()),
    )
    op.create_index("journals_by_job", "journals", ["job_id"], unique=True)
    _index("journals", "with_duplicate", "duplicate_at IS NOT NULL", "duplicate_at")
    op.create_table(
        "journal_entries",
        sa.Column("journal", sa.BigInteger(), primary_key=True),
        sa.Column("position", sa.BigInteger(), primary_key=True),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("occurrence", sa.Integer(), nullable=False),
        sa.Column("item", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("begun_after", sa.BigInteger(), nullable=False),
        sa.Column("is_void", sa.Boolean(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double()),
        sa.Column("due_at", sa.Double()),
        sa.Column("child_id", sa.Text()),
        sa.Column("traceparent", sa.Text()),
        sa.Column("error", sa.LargeBinary()),
        sa.Column("value", sa.LargeBinary()),
        sa.Column("request", sa.LargeBinary()),
        sa.Column("ended_after", sa.BigInteger()),
    )
    _index("journal_entries", "by_child", "child_id IS NOT NULL", "child_id")
    _index("journal_entries", "open", "finished_at IS NULL", "journal", "name", "occurrence")
    op.create_table(
        "signals",
        sa.Column("seq", _SERIAL, primary_key=True),
        sa.Column("journal", sa.BigInteger(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("signal_id", sa.Text()),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("payload", sa.LargeBinary()),
    )
    op.create_index("signals_by_id", "signals", ["journal", "signal_id"], unique=True)
    _index("signals", "pending", "payload IS NOT NULL", "journal", "name", "seq")


def _index(table: str, name: str, where: str, *columns: str) -> None:
    only = sa.text(where)
    op.create_index(f"{table}_{name}", table, columns, sqlite_where=only, postgresql_where=only)
