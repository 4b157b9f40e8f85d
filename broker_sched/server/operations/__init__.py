"""The operations that a server carries out, whichever way the request came.

`jobs.get` is the function `get` in `jobs.py`, and so on.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from broker_sched.amqp.errors import ConnectionLost
from broker_sched.model import codec, workflow
from broker_sched.model.errors import (
    BrokerUnavailable,
    ConfigError,
    InvalidJob,
    RequestFailed,
    SubmitUnconfirmed,
    nearest,
)
from broker_sched.model.job import Job
from broker_sched.model.schedule import Schedule
from broker_sched.protocol.requests import OPERATIONS, SubmitJob
from broker_sched.server.operations import (
    aside,
    audit,
    dead,
    jobs,
    journals,
    limits,
    queues,
    runs,
    schedules,
    server,
    tasks,
    workers,
)
from broker_sched.server.operations.context import Context, log
from broker_sched.store.database import BadData, StoreUnavailable

LARGEST_REQUEST = workflow.LARGEST_WORKFLOW + 1000

_GROUPS = {
    "jobs": jobs,
    "journals": journals,
    "dead": dead,
    "runs": runs,
    "schedules": schedules,
    "queues": queues,
    "limits": limits,
    "tasks": tasks,
    "workers": workers,
    "aside": aside,
    "audit": audit,
    "server": server,
}
_WHAT: dict[type, str] = {Job: "job", SubmitJob: "job", Schedule: "schedule"}
_READERS: dict[str, codec.Reader[Any]] = {
    op: codec.Reader(spec.params, _WHAT.get(spec.params, "request"), Job)
    for op, spec in OPERATIONS.items()
}


async def carry_out(context: Context, op: str, params: bytes) -> Any:
    """Checks the parameters and runs the operation. Any refusal is a `RequestFailed`."""
    if op not in OPERATIONS:
        hint = nearest(op, OPERATIONS)
        raise RequestFailed(f"there is no operation {op[:100]!r}{hint}", "unknown_op")
    group, _, name = op.replace(".list", ".list_").replace(".set", ".set_").partition(".")
    with refusing(op):
        if op == "runs.submit":
            checked = await asyncio.to_thread(workflow.read_workflow, params)
        else:
            checked = _READERS[op].read(params, LARGEST_REQUEST)
        return await getattr(_GROUPS[group], name)(context, checked)


@contextlib.contextmanager
def refusing(op: str) -> Iterator[None]:
    """Turns bad input, and trouble with the broker or the database, into a `RequestFailed`."""
    try:
        yield
    except (InvalidJob, BadData) as error:
        raise RequestFailed(str(error)) from None
    except (ConnectionLost, BrokerUnavailable, SubmitUnconfirmed) as error:
        raise RequestFailed(f"the broker is not available: {error}", "unavailable") from None
    except ConfigError as error:
        log.error("%s failed: %s", op, error)
        raise RequestFailed(str(error), "unavailable") from None
    except StoreUnavailable as error:
        raise RequestFailed(f"the server's database failed: {error}", "unavailable") from None
