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
_NOT_REFUSED = text("refused_by IS NULL")
_IS_OPEN = text("finished_at IS NULL")
_AWAITS_TURN = text("blocked_on IS NOT NULL AND turn IS NOT NULL")


def _index_where_set(name: str, where: str, *columns: str, unique: bool = False) -> Index:
    """An index of only the rows in which the column `where` is set, so plain jobs do not pay."""
    is_set = text(f'"{where}" IS NOT NULL')
    return Index(name, *columns, unique=unique, sqlite_where=is_set, postgresql_where=is_set)


# The namespace that this database belongs to, its random number, and what it knows of its broker.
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
    Column("key", Text),
    Column("run_id", Text),
    Column("step", Text),
    Column("item", Integer),
    Column("schedule", Text),
    Column("tick", Double),
    Column("run_at", Double),
    Column("expires_at", Double),
    # When the clock must wake the job, and the wait queue in which it waits for permits or a turn.
    Column("due_at", Double),
    Column("blocked_on", Text),
    # Whether its run, schedule or duplicates have yet to learn of its end. Null for a plain job.
    Column("is_open", Boolean),
    # When the server last sent its message.
    Column("released_at", Double),
    # Of the latest attempt's span, and until then of the span that submitted it.
    Column("traceparent", Text),
    # Large values come last, where SQLite need not read past them.
    Column("needs", LargeBinary),
    Column("progress", LargeBinary),
    Column("error", LargeBinary),
    Column("properties", LargeBinary),
    Column("result", LargeBinary),
    Column("body", LargeBinary),
    # A job with a fair key draws a `turn` as it begins to wait for one, and the lowest goes first.
    # It keeps the number once it is released, which is how the jobs in flight are counted.
    Column("fair_key", Text),
    Column("turn", BigInteger),
    # For a step of a broadcast, its index and the count, like "2/5".
    Column("shard", Text),
    # A durable function's `Suspension` while it waits, and empty once it has gone on.
    Column("suspension", LargeBinary),
    Index("jobs_by_id", "id", unique=True),
    Index("jobs_by_state", "state", "seq"),
    Index("jobs_by_task", "task", "seq"),
    Index("jobs_by_queue", "queue", "seq"),
    Index("jobs_by_time", "submitted_at", "seq"),
    _index_where_set("jobs_by_end", "finished_at", "state", "finished_at"),
    _index_where_set("jobs_by_key", "key", "key", "task", unique=True),
    _index_where_set("jobs_by_due", "due_at", "priority", "due_at"),
    _index_where_set("jobs_by_limit", "blocked_on", "blocked_on", "priority", "seq"),
    _index_where_set("jobs_by_run", "run_id", "run_id", "state", "step", "item"),
    _index_where_set("jobs_by_schedule", "schedule", "schedule", "seq"),
    _index_where_set("jobs_by_shard", "shard", "state", "shard"),
    _index_where_set("jobs_by_turn", "turn", "queue", "state", "priority", "turn", "seq"),
    Index(
        "jobs_by_fair_key",
        "blocked_on",
        "turn",
        sqlite_where=_AWAITS_TURN,
        postgresql_where=_AWAITS_TURN,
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

# See `model.labels`.
job_labels = Table(
    "job_labels",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("labels", Text, nullable=False),
)

# Messages that a transaction produced, until the broker has confirmed them.
outbox = Table(
    "outbox",
    metadata,
    Column("seq", _SERIAL, primary_key=True),
    Column("lease", Text, index=True),
    Column("leased_until", Double, nullable=False),
    Column("made_at", Double),
    # The destination, once that has refused this message or an earlier one.
    Column("refused_by", Text),
    Column("exchange", Text, nullable=False),
    Column("routing_key", LargeBinary, nullable=False),
    Column("best_effort", Boolean, nullable=False),
    Column("properties", LargeBinary, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("outbox_ready", "seq", sqlite_where=_NOT_REFUSED, postgresql_where=_NOT_REFUSED),
    _index_where_set("outbox_refused", "refused_by", "refused_by", "seq"),
)

# The rest of sliced work. See `model.continuation`.
continuations = Table(
    "continuations",
    metadata,
    Column("seq", _SERIAL, primary_key=True),
    Column("subject", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("generation", Integer, nullable=False),
    Column("step", Text),
    Column("cursor", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("continuations_in_order", "subject", "seq"),
)

# What failed and waits for an operator. An id is a kind and a name, such as `run 17`.
set_aside = Table(
    "set_aside",
    metadata,
    Column("seq", _SERIAL, primary_key=True),
    Column("id", Text, nullable=False),
    Column("cause", Text, nullable=False),
    Column("at", Double, nullable=False),
    # Only for a message.
    Column("exchange", Text),
    Column("routing_key", LargeBinary),
    Column("properties", LargeBinary),
    Column("body", LargeBinary),
    Index("set_aside_by_id", "id", unique=True),
)

# The ids of duplicates, each with the job that holds its key, and their reply addresses.
aliases = Table(
    "aliases",
    metadata,
    Column("id", Text, primary_key=True),
    Column("job_id", Text, nullable=False, index=True),
    # When the server heard of it, if its job may have given up the key by then. See `engine.keys`.
    Column("heard_at", Double),
)

askers = Table(
    "askers",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("address", LargeBinary, primary_key=True),
    Column("heard_at", Double),
)

# The jobs that hold their key for less than their whole life, also once they have given it up.
key_holds = Table(
    "key_holds",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("task", Text, nullable=False),
    Column("key", Text, nullable=False, index=True),
    Column("until", Integer, nullable=False),
    # The submit whose arguments the job has.
    Column("latest_at", Double, nullable=False),
    Column("latest_id", Text, nullable=False),
    # The last duplicate that is unsure, whole.
    Column("spare_heard_at", Double),
    Column("spare", LargeBinary),
)

# Wait queues. Jobs that need the same permits share one, which their `blocked_on` names. A wait
# queue's own `blocked_on` is the key of the limit at which it waits.
lines = Table(
    "lines",
    metadata,
    Column("name", Text, primary_key=True),
    Column("blocked_on", Text, nullable=False),
    # The position of its first job: the priority, negated, and then the job's `seq`.
    Column("rank", Integer, nullable=False),
    Column("seq", BigInteger, nullable=False),
    Column("needs", LargeBinary, nullable=False),
    Index("lines_by_limit", "blocked_on", "rank", "seq"),
)

# The permits that attempts hold. One of a rate limit has a period, and later a time to free.
slots = Table(
    "slots",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("generation", Integer, primary_key=True),
    Column("attempt", Integer, primary_key=True),
    Column("key", Text, primary_key=True, index=True),
    Column("period", Double),
    Column("frees_at", Double),
    _index_where_set("slots_by_time", "frees_at", "frees_at"),
)

# See `model.fairness.Pace`.
fair_queues = Table(
    "fair_queues",
    metadata,
    Column("queue", Text, primary_key=True),
    Column("in_flight", Integer, nullable=False),
    Column("recent_ends", Double, nullable=False),
    Column("at", Double, nullable=False),
    Column("slots", BigInteger, nullable=False),
    Column("counted_at", Double, nullable=False),
)

# What an operator has set in place of a limit's values in the code. Null leaves a value as it is.
changed_limits = Table(
    "changed_limits",
    metadata,
    Column("name", Text, primary_key=True),
    Column("concurrency", Integer),
    Column("rate", Text),
)

# Cancels that a worker or a late submit must still hear of, and pauses.
notices = Table(
    "notices",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("version", BigInteger, nullable=False),
    Column("is_on", Boolean, nullable=False),
    Column("made_at", Double, nullable=False),
)

# One for each durable function that has started or got a signal. Its lock guards its entries.
journals = Table(
    "journals",
    metadata,
    Column("seq", _SERIAL, primary_key=True),
    # Null once the job is removed. The pruner then removes the entries and signals, in slices.
    Column("job_id", Text),
    # The stretch that holds it or held it last, and the counters of that stretch's message.
    Column("stretch", Text),
    Column("generation", Integer, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("restarts", Integer, nullable=False),
    # Whether entries of that stretch may still come, and when the server heard that it has ended.
    Column("is_open", Boolean, nullable=False),
    Column("suspended_at", Double),
    # Every entry from `first` up to `length` is there.
    Column("first", BigInteger, nullable=False),
    Column("length", BigInteger, nullable=False),
    # The latest generation that was cancelled.
    Column("cancelled_in", Integer, nullable=False),
    # When a duplicate was first dropped in favour of that stretch.
    Column("duplicate_at", Double),
    Index("journals_by_job", "job_id", unique=True),
    _index_where_set("journals_with_duplicate", "duplicate_at", "duplicate_at"),
)

# See `model.journal.Entry`.
journal_entries = Table(
    "journal_entries",
    metadata,
    Column("journal", BigInteger, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("occurrence", Integer, nullable=False),
    Column("item", Integer, nullable=False),
    Column("state", Text, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("begun_after", BigInteger, nullable=False),
    Column("is_void", Boolean, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("finished_at", Double),
    Column("due_at", Double),
    Column("child_id", Text),
    Column("traceparent", Text),
    Column("error", LargeBinary),
    Column("value", LargeBinary),
    Column("request", LargeBinary),
    # The length of the journal when the server ended it.
    Column("ended_after", BigInteger),
    _index_where_set("journal_entries_by_child", "child_id", "child_id"),
    Index(
        "journal_entries_open",
        "journal",
        "name",
        "occurrence",
        sqlite_where=_IS_OPEN,
        postgresql_where=_IS_OPEN,
    ),
)

# A signal that a wait has taken loses its payload, and stays only for its `signal_id`.
signals = Table(
    "signals",
    metadata,
    Column("seq", _SERIAL, primary_key=True),
    Column("journal", BigInteger, nullable=False),
    Column("name", Text, nullable=False),
    Column("signal_id", Text),
    Column("at", Double, nullable=False),
    Column("payload", LargeBinary),
    Index("signals_by_id", "journal", "signal_id", unique=True),
    _index_where_set("signals_pending", "payload", "journal", "name", "seq"),
)

runs = Table(
    "runs",
    metadata,
    Column("seq", _SERIAL, primary_key=True),
    Column("id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("key", Text),
    Column("state", Text, nullable=False),
    # What `state` becomes when no step is open.
    Column("verdict", Text, nullable=False),
    Column("open_steps", Integer, nullable=False),
    # How many continuations must still store or reopen its steps. Until then none starts.
    Column("unprepared", Integer),
    Column("generation", Integer, nullable=False),
    Column("schedule", Text),
    Column("tick", Double),
    Column("submitted_at", Double, nullable=False),
    Column("finished_at", Double),
    # The run's own span, the span that started it, and when; a resume makes another.
    Column("traceparent", Text),
    Column("traced_from", Text),
    Column("traced_at", Double),
    Column("meta", LargeBinary, nullable=False),
    Column("params", LargeBinary, nullable=False),
    Column("forbids_resume", Boolean),
    Index("runs_by_id", "id", unique=True),
    _index_where_set("runs_by_key", "key", "key", "name", unique=True),
    _index_where_set("runs_by_end", "finished_at", "state", "finished_at"),
)

# A step's state and result are those of its row in `jobs`.
steps = Table(
    "steps",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("position", Integer, nullable=False),
    Column("level", Integer, nullable=False),
    Column("runs_when", Text, nullable=False),
    # Null once the step is started or skipped.
    Column("open_parents", Integer),
    Column("saw_failure", Boolean, nullable=False),
    Column("open_items", Integer, nullable=False),
    # How many more items `max_parallel` would let start, if they were made already.
    Column("free_places", Integer),
    Column("children", LargeBinary, nullable=False),
    Column("parents", LargeBinary, nullable=False),
    Column("spec", LargeBinary, nullable=False),
    Index("steps_in_order", "run_id", "position"),
)

schedules = Table(
    "schedules",
    metadata,
    Column("name", Text, primary_key=True),
    Column("app", Text),
    Column("paused", Boolean, nullable=False),
    Column("next_at", Double, index=True),
    Column("last_tick", Double),
    Column("spec", LargeBinary, nullable=False),
)

# The unfinished ticks of schedules that care about overlap.
ticks = Table(
    "ticks",
    metadata,
    Column("schedule", Text, primary_key=True),
    Column("tick", Double, primary_key=True),
    # started, queued, or held by a pause.
    Column("state", Text, nullable=False),
    Index("ticks_in_line", "schedule", "state", "tick"),
)

workers = Table(
    "workers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("state", Text, nullable=False),
    Column("sent_at", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("heartbeat", LargeBinary, nullable=False),
)

# Statistics: what ended in each ten seconds of the last day.
tallies = Table(
    "tallies",
    metadata,
    Column("at", BigInteger, primary_key=True, autoincrement=False),
    Column("queue", Text, primary_key=True),
    Column("succeeded", BigInteger, nullable=False),
    Column("failed", BigInteger, nullable=False),
    Column("retried", BigInteger, nullable=False),
    Column("ran", BigInteger, nullable=False),
    Column("run_time", Double, nullable=False),
    Column("waited", BigInteger, nullable=False),
    Column("wait_time", Double, nullable=False),
)

# Statistics by task, in spans of a minute and of an hour. See `model.task_figures`.
task_tallies = Table(
    "task_tallies",
    metadata,
    Column("span", Integer, primary_key=True),
    Column("measure", Text, primary_key=True),
    Column("task", Text, primary_key=True),
    Column("at", BigInteger, primary_key=True),
    Column("bucket", Integer, primary_key=True),
    Column("total", BigInteger, nullable=False),
    Index("task_tallies_by_time", "span", "at"),
)

# One row for each start of a job that has logged something, or that was cut short.
job_logs = Table(
    "job_logs",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("generation", Integer, primary_key=True),
    Column("attempt", Integer, primary_key=True),
    Column("restarts", Integer, primary_key=True),
    Column("worker", Text),
    Column("started_at", Double),
    Column("was_interrupted", Boolean, nullable=False),
    # How many lines the task had written. A log with more replaces this one.
    Column("written", BigInteger, nullable=False),
    Column("log", LargeBinary),
)

# What operators have changed, and what the rescuer has repaired.
audit_log = Table(
    "audit_log",
    metadata,
    Column("seq", _SERIAL, primary_key=True),
    Column("at", Double, nullable=False),
    Column("is_repair", Boolean, nullable=False),
    Column("source", Text, nullable=False),
    Column("change", Text, nullable=False),
    Index("audit_log_by_kind", "is_repair", "seq"),
)

# What may not be used again, on any server: a form that was sent, and a login that was ended.
spent_tickets = Table(
    "spent_tickets",
    metadata,
    Column("id", Text, primary_key=True),
    Column("kept_until", Double, nullable=False),
    Column("outcome", LargeBinary),
    Index("spent_tickets_by_time", "kept_until"),
)
