"""What operators look up: jobs' logs, figures by task and the audit log. Also spent tickets.

All tables are new, so a server of release 0.1 can go on.
"""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "job_logs",
        sa.Column("job_id", sa.Text(), primary_key=True),
        sa.Column("generation", sa.Integer(), primary_key=True),
        sa.Column("attempt", sa.Integer(), primary_key=True),
        sa.Column("restarts", sa.Integer(), primary_key=True),
        sa.Column("worker", sa.Text()),
        sa.Column("started_at", sa.Double()),
        sa.Column("was_interrupted", sa.Boolean(), nullable=False),
        sa.Column("written", sa.BigInteger(), nullable=False),
        sa.Column("log", sa.LargeBinary()),
    )
    op.create_table(
        "task_tallies",
        sa.Column("span", sa.Integer(), primary_key=True),
        sa.Column("measure", sa.Text(), primary_key=True),
        sa.Column("task", sa.Text(), primary_key=True),
        sa.Column("at", sa.BigInteger(), primary_key=True),
        sa.Column("bucket", sa.Integer(), primary_key=True),
        sa.Column("total", sa.BigInteger(), nullable=False),
    )
    op.create_index("task_tallies_by_time", "task_tallies", ["span", "at"])
    op.create_table(
        "audit_log",
        sa.Column("seq", _SERIAL, primary_key=True),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("is_repair", sa.Boolean(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("change", sa.Text(), nullable=False),
    )
    op.create_index("audit_log_by_kind", "audit_log", ["is_repair", "seq"])
    op.create_table(
        "spent_tickets",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("kept_until", sa.Double(), nullable=False),
        sa.Column("outcome", sa.LargeBinary()),
    )
    op.create_index("spent_tickets_by_time", "spent_tickets", ["kept_until"])
