"""A broadcast: a run with one step, called a shard, for each worker process.

Each worker has an inbox, which is a queue of its own. A shard's `queue` is the address of that
inbox, so its retries and its permits take the same ways as any job's.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import KEY_OPTIONS, Job
from broker_sched.model.workflow import LARGEST_WORKFLOW, LITERAL, Step, StoredStep, WorkflowData

INBOX = "@"
"""How an inbox's address begins. No queue's name can."""

_SHARD = re.compile(r"([0-9]{1,6})/([0-9]{1,6})")


def new_address() -> str:
    return INBOX + secrets.token_hex(8)


def read_shard(text: str) -> tuple[int, int] | None:
    """The index and the count in a text like "2/5"."""
    match = _SHARD.fullmatch(text)
    return match and (int(match[1]), int(match[2]))


def check(job: Job) -> None:
    """Raises `ValueError` for what a broadcast cannot have."""
    for option in (*KEY_OPTIONS, "fair_key"):
        if getattr(job, option) is not None:
            raise ValueError(f"a broadcast takes no {option}")


def as_workflow(job: Job, inboxes: Mapping[str, str]) -> WorkflowData:
    """`inboxes` has each worker's address by its name. The job's id and key become the run's."""
    size = len(codec.encode(job)) * len(inboxes)
    if size > LARGEST_WORKFLOW:
        raise InvalidJob(
            f"a copy for each of {len(inboxes):,} workers makes {size:,} bytes, and the limit is "
            f"{LARGEST_WORKFLOW:,}: send a reference to the data instead"
        )
    fields: dict[str, Any] = {name: getattr(job, name) for name in Job.__struct_fields__} | {
        "id": None,
        "key": None,
        "queue": None,
        "args": [{LITERAL: value} for value in job.args],
        "kwargs": {name: {LITERAL: value} for name, value in job.kwargs.items()},
    }
    steps: dict[str, Step] = {
        name: StoredStep(**fields, inbox=address, shard=f"{index}/{len(inboxes)}")
        for index, (name, address) in enumerate(sorted(inboxes.items()))
    }
    return WorkflowData(job.task, steps, id=job.id, key=job.key, meta=job.meta)
