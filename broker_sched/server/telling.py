"""Tells observers and traces of what ended in the store."""

import contextlib
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.hooks.observers import Observers
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import read_job
from broker_sched.protocol.requests import GetRun
from broker_sched.settings import LARGEST_SIZE
from broker_sched.store.queries import job_status, run_status


def prepare(work: UnitOfWork, observers: Observers) -> Callable[[], None]:
    """Reads inside the transaction. Call the result after the commit."""
    events = [event for event in work.ended_here if event.state in observers.states]
    metas = {event.id: _meta(work.connection, event.id) for event in events}
    statuses = [
        run_status.run_status(work.connection, GetRun(run.id))
        for run in (work.ended_runs if observers.watch("on_run_finished") else ())
    ]

    def tell() -> None:
        for event in events:
            observers.ended(event, *metas[event.id])
        for status in statuses:
            observers.tell_later("on_run_finished", status, 500 * len(status.steps))
        for run in work.ended_runs:
            if work.spans is not None and run.traced_at is not None:
                labels = {"run_id": run.id, "state": run.state, "schedule": run.schedule}
                times = run.traced_at, run.finished_at
                work.spans.end_run(run.name, run.traceparent, run.traced_from, times, labels)

    return tell


def _meta(connection: sa.Connection, job_id: str) -> tuple[dict[str, Any] | None, int]:
    body = job_status.body(connection, job_id)
    with contextlib.suppress(InvalidJob):
        return read_job(body, LARGEST_SIZE).meta, len(body)
    return None, 0
