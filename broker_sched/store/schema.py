"""The tables. Times are seconds since 1970; what users wrote is kept as bytes."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

metadata = MetaData()

# Only SQLite's plain INTEGER counts by itself, and it has 64 bits.
_SERIAL = BigInteger().with_variant(Integer(), "sqlite")

facts = Table(
    "facts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

# The latest attempt is part of the row, so a job that succeeds at once writes to no other table.
jobs = Table(
    "jobs",
    metadata,
    Column("seq", _SERIAL, primary_key=True),
    Column("id", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("task", Text),
    Column("queue", Text, nullable=False),
    Column("priority", Integer),
    Column("generation", Integer, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("phase", BigInteger, nullable=False),
    Column("submitted_at", Double, nullable=False),
    Column("picked_at", Double),
    Column("started_at", Double),
    Column("finished_at", Double),
    Column("retry_at", Double),
    Column("worker", Text),
    Column("reason", Text),
    Column("error_type", Text),
    # Large values come last, where SQLite need not read past them.
    Column("progress", LargeBinary),
    Column("error", LargeBinary),
    Column("properties", LargeBinary),
    Column("result", LargeBinary),
    Column("body", LargeBinary),
    Index("jobs_by_id", "id", unique=True),
    Index("jobs_by_state", "state", "seq"),
    Index(
        *("jobs_by_end", "state", "finished_at"),
        sqlite_where=text("finished_at IS NOT NULL"),
        postgresql_where=text("finished_at IS NOT NULL"),
    ),
)

failed_attempts = Table(
    "failed_attempts",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("generation", Integer, primary_key=True),
    Column("attempt", Integer, primary_key=True),
    Column("worker", Text),
    Column("picked_at", Double),
    Column("started_at", Double),
    Column("finished_at", Double),
    Column("reason", Text),
    Column("error", LargeBinary),
)

outbox = Table(
    "outbox",
    metadata,
    Column("seq", _SERIAL, primary_key=True),
    Column("exchange", Text, nullable=False),
    Column("routing_key", LargeBinary, nullable=False),
    Column("best_effort", Boolean, nullable=False),
    Column("properties", LargeBinary, nullable=False),
    Column("body", LargeBinary, nullable=False),
)
