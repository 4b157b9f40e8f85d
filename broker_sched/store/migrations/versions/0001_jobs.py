"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "aliases",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_aliases_job_id"), "aliases", ["job_id"])
    op.create_table(
        "askers",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("address", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "address"),
    )
    op.create_table(
        "facts",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "failed_attempts",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("generation", sa.Integer(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=True),
        sa.Column("picked_at", sa.Double(), nullable=True),
        sa.Column("started_at", sa.Double(), nullable=True),
        sa.Column("finished_at", sa.Double(), nullable=True),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.Column("error", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("job_id", "generation", "attempt"),
    )
    op.create_table(
        "jobs",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("task", sa.Text(), nullable=True),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("priority", sa.Integer(), nullable=True),
        sa.Column("generation", sa.Integer(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("phase", sa.BigInteger(), nullable=False),
        sa.Column("submitted_at", sa.Double(), nullable=False),
        sa.Column("picked_at", sa.Double(), nullable=True),
        sa.Column("started_at", sa.Double(), nullable=True),
        sa.Column("finished_at", sa.Double(), nullable=True),
        sa.Column("retry_at", sa.Double(), nullable=True),
        sa.Column("worker", sa.Text(), nullable=True),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.Column("error_type", sa.Text(), nullable=True),
        sa.Column("key", sa.Text(), nullable=True),
        sa.Column("run_id", sa.Text(), nullable=True),
        sa.Column("step", sa.Text(), nullable=True),
        sa.Column("item", sa.Integer(), nullable=True),
        sa.Column("schedule", sa.Text(), nullable=True),
        sa.Column("tick", sa.Double(), nullable=True),
        sa.Column("run_at", sa.Double(), nullable=True),
        sa.Column("expires_at", sa.Double(), nullable=True),
        sa.Column("due_at", sa.Double(), nullable=True),
        sa.Column("blocked_on", sa.Text(), nullable=True),
        sa.Column("is_open", sa.Boolean(), nullable=True),
        sa.Column("traceparent", sa.Text(), nullable=True),
        sa.Column("needs", sa.LargeBinary(), nullable=True),
        sa.Column("progress", sa.LargeBinary(), nullable=True),
        sa.Column("error", sa.LargeBinary(), nullable=True),
        sa.Column("properties", sa.LargeBinary(), nullable=True),
        sa.Column("result", sa.LargeBinary(), nullable=True),
        sa.Column("body", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("seq"),
    )
    op.create_index(
        "jobs_by_due",
        "jobs",
        ["priority", "due_at"],
        sqlite_where=sa.text('"due_at" IS NOT NULL'),
        postgresql_where=sa.text('"due_at" IS NOT NULL'),
    )
    op.create_index(
        "jobs_by_end",
        "jobs",
        ["state", "finished_at"],
        sqlite_where=sa.text('"finished_at" IS NOT NULL'),
        postgresql_where=sa.text('"finished_at" IS NOT NULL'),
    )
    op.create_index("jobs_by_id", "jobs", ["id"], unique=True)
    op.create_index(
        "jobs_by_key",
        "jobs",
        ["key", "task"],
        unique=True,
        sqlite_where=sa.text('"key" IS NOT NULL'),
        postgresql_where=sa.text('"key" IS NOT NULL'),
    )
    op.create_index(
        "jobs_by_limit",
        "jobs",
        ["blocked_on", "priority", "seq"],
        sqlite_where=sa.text('"blocked_on" IS NOT NULL'),
        postgresql_where=sa.text('"blocked_on" IS NOT NULL'),
    )
    op.create_index("jobs_by_queue", "jobs", ["queue", "seq"])
    op.create_index(
        "jobs_by_run",
        "jobs",
        ["run_id", "state", "step", "item"],
        sqlite_where=sa.text('"run_id" IS NOT NULL'),
        postgresql_where=sa.text('"run_id" IS NOT NULL'),
    )
    op.create_index(
        "jobs_by_schedule",
        "jobs",
        ["schedule", "seq"],
        sqlite_where=sa.text('"schedule" IS NOT NULL'),
        postgresql_where=sa.text('"schedule" IS NOT NULL'),
    )
    op.create_index("jobs_by_state", "jobs", ["state", "seq"])
    op.create_index("jobs_by_task", "jobs", ["task", "seq"])
    op.create_index("jobs_by_time", "jobs", ["submitted_at", "seq"])
    op.create_table(
        "lines",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("blocked_on", sa.Text(), nullable=False),
        sa.Column("rank", sa.Integer(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("needs", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_index("lines_by_limit", "lines", ["blocked_on", "rank", "seq"])
    op.create_table(
        "notices",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("is_on", sa.Boolean(), nullable=False),
        sa.Column("made_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("kind", "name"),
    )
    op.create_table(
        "outbox",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("lease", sa.Text(), nullable=True),
        sa.Column("leased_until", sa.Double(), nullable=False),
        sa.Column("exchange", sa.Text(), nullable=False),
        sa.Column("routing_key", sa.LargeBinary(), nullable=False),
        sa.Column("best_effort", sa.Boolean(), nullable=False),
        sa.Column("properties", sa.LargeBinary(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("seq"),
    )
    op.create_index(op.f("ix_outbox_lease"), "outbox", ["lease"])
    op.create_table(
        "runs",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("verdict", sa.Text(), nullable=False),
        sa.Column("open_steps", sa.Integer(), nullable=False),
        sa.Column("generation", sa.Integer(), nullable=False),
        sa.Column("schedule", sa.Text(), nullable=True),
        sa.Column("tick", sa.Double(), nullable=True),
        sa.Column("submitted_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double(), nullable=True),
        sa.Column("traceparent", sa.Text(), nullable=True),
        sa.Column("traced_from", sa.Text(), nullable=True),
        sa.Column("traced_at", sa.Double(), nullable=True),
        sa.Column("meta", sa.LargeBinary(), nullable=False),
        sa.Column("params", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("seq"),
    )
    op.create_index(
        "runs_by_end",
        "runs",
        ["state", "finished_at"],
        sqlite_where=sa.text('"finished_at" IS NOT NULL'),
        postgresql_where=sa.text('"finished_at" IS NOT NULL'),
    )
    op.create_index("runs_by_id", "runs", ["id"], unique=True)
    op.create_index(
        "runs_by_key",
        "runs",
        ["key", "name"],
        unique=True,
        sqlite_where=sa.text('"key" IS NOT NULL'),
        postgresql_where=sa.text('"key" IS NOT NULL'),
    )
    op.create_table(
        "schedules",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("app", sa.Text(), nullable=True),
        sa.Column("paused", sa.Boolean(), nullable=False),
        sa.Column("next_at", sa.Double(), nullable=True),
        sa.Column("last_tick", sa.Double(), nullable=True),
        sa.Column("spec", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_index(op.f("ix_schedules_next_at"), "schedules", ["next_at"])
    op.create_table(
        "slots",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("generation", sa.Integer(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("period", sa.Double(), nullable=True),
        sa.Column("frees_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("job_id", "generation", "attempt", "key"),
    )
    op.create_index(op.f("ix_slots_key"), "slots", ["key"])
    op.create_index(
        "slots_by_time",
        "slots",
        ["frees_at"],
        sqlite_where=sa.text('"frees_at" IS NOT NULL'),
        postgresql_where=sa.text('"frees_at" IS NOT NULL'),
    )
    op.create_table(
        "steps",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("level", sa.Integer(), nullable=False),
        sa.Column("runs_when", sa.Text(), nullable=False),
        sa.Column("open_parents", sa.Integer(), nullable=True),
        sa.Column("saw_failure", sa.Boolean(), nullable=False),
        sa.Column("open_items", sa.Integer(), nullable=False),
        sa.Column("children", sa.LargeBinary(), nullable=False),
        sa.Column("parents", sa.LargeBinary(), nullable=False),
        sa.Column("spec", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "name"),
    )
    op.create_index("steps_in_order", "steps", ["run_id", "position"])
    op.create_table(
        "tallies",
        sa.Column("at", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("succeeded", sa.BigInteger(), nullable=False),
        sa.Column("failed", sa.BigInteger(), nullable=False),
        sa.Column("retried", sa.BigInteger(), nullable=False),
        sa.Column("ran", sa.BigInteger(), nullable=False),
        sa.Column("run_time", sa.Double(), nullable=False),
        sa.Column("waited", sa.BigInteger(), nullable=False),
        sa.Column("wait_time", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("at", "queue"),
    )
    op.create_table(
        "ticks",
        sa.Column("schedule", sa.Text(), nullable=False),
        sa.Column("tick", sa.Double(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("schedule", "tick"),
    )
    op.create_index("ticks_in_line", "ticks", ["schedule", "state", "tick"])
    op.create_table(
        "workers",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("sent_at", sa.Double(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("heartbeat", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
