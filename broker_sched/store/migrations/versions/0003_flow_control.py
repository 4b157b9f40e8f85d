"""Labels for filters on `meta`, changed limits, keys that end early, turns and shards.

No table is rewritten, and a server of release 0.1 can go on.
"""

import sqlalchemy as sa
from alembic import op

from broker_sched.model.labels import labels_in

revision = "0003"
down_revision = "0002"

_PAGE = 200


def upgrade() -> None:
    job_labels = op.create_table(
        "job_labels",
        sa.Column("job_id", sa.Text(), primary_key=True),
        sa.Column("labels", sa.Text(), nullable=False),
    )
    op.create_table(
        "changed_limits",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("concurrency", sa.Integer()),
        sa.Column("rate", sa.Text()),
    )
    op.create_table(
        "key_holds",
        sa.Column("job_id", sa.Text(), primary_key=True),
        sa.Column("task", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("until", sa.Integer(), nullable=False),
        sa.Column("latest_at", sa.Double(), nullable=False),
        sa.Column("latest_id", sa.Text(), nullable=False),
        sa.Column("spare_heard_at", sa.Double()),
        sa.Column("spare", sa.LargeBinary()),
    )
    op.create_index("ix_key_holds_key", "key_holds", ["key"])
    op.add_column("aliases", sa.Column("heard_at", sa.Double()))
    op.add_column("askers", sa.Column("heard_at", sa.Double()))
    _add_turns()
    op.add_column("jobs", sa.Column("shard", sa.Text()))
    _index_jobs("jobs_by_shard", "shard IS NOT NULL", "state", "shard")
    _label_stored_jobs(job_labels)


def _add_turns() -> None:
    op.add_column("jobs", sa.Column("fair_key", sa.Text()))
    op.add_column("jobs", sa.Column("turn", sa.BigInteger()))
    _index_jobs("jobs_by_turn", "turn IS NOT NULL", "queue", "state", "priority", "turn", "seq")
    _index_jobs(
        "jobs_by_fair_key", "blocked_on IS NOT NULL AND turn IS NOT NULL", "blocked_on", "turn"
    )
    op.create_table(
        "fair_queues",
        sa.Column("queue", sa.Text(), primary_key=True),
        sa.Column("in_flight", sa.Integer(), nullable=False),
        sa.Column("recent_ends", sa.Double(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("slots", sa.BigInteger(), nullable=False),
        sa.Column("counted_at", sa.Double(), nullable=False),
    )


def _index_jobs(name: str, where: str, *columns: str) -> None:
    only = sa.text(where)
    op.create_index(name, "jobs", columns, sqlite_where=only, postgresql_where=only)


def _label_stored_jobs(job_labels: sa.Table) -> None:
    """Leaves out the jobs that have succeeded. They are most of a store, and need no operator."""
    connection = op.get_bind()
    jobs = sa.table("jobs", *map(sa.column, ("seq", "id", "state", "body")))
    for state in ("scheduled", "waiting", "queued", "running", "retrying", "failed", "cancelled"):
        page = sa.select(jobs).where(jobs.c.state == state).order_by(jobs.c.seq).limit(_PAGE)
        after = 0
        while rows := connection.execute(page.where(jobs.c.seq > after)).all():
            found = {row.id: labels_in(bytes(row.body or b"")) for row in rows}
            if labelled := [{"job_id": k, "labels": v} for k, v in found.items() if v]:
                connection.execute(job_labels.insert(), labelled)
            after = rows[-1].seq
