"""Reads all steps of a run, with only what a picture of the run needs."""

import msgspec
import sqlalchemy as sa

from broker_sched.model.outline import Outline, OutlineStep
from broker_sched.model.workflow import job_id
from broker_sched.store.queries import run_status
from broker_sched.store.queries import runs as stored_runs
from broker_sched.store.schema import jobs, steps
from broker_sched.store.sql import Connection, columns

_read_names = msgspec.json.Decoder(list[str]).decode
_its_job = jobs.c.id == sa.bindparam("prefix", type_=sa.Text) + steps.c.name
_steps = (
    sa.select(
        *columns(steps, "name", "level", "parents"),
        *columns(jobs, "task", "state", "started_at", "finished_at"),
    )
    .select_from(steps.outerjoin(jobs, _its_job))
    .where(steps.c.run_id == sa.bindparam("run"))
    .order_by(steps.c.position)
)


def read(connection: Connection, run_id: str) -> Outline:
    run = stored_runs.get(connection, run_id)
    items = run_status.item_counts(connection, run_id)
    rows = connection.execute(_steps, {"run": run_id, "prefix": job_id(run_id, "")}).all()
    found = [
        OutlineStep(name, level, _read_names(parents), task, state, began, ended, items.get(name))
        for name, level, parents, task, state, began, ended in rows
    ]
    return Outline(found, is_resumable=bool(found) and not run.forbids_resume)
