"""A wait for a result, when the caller is itself a job."""

import asyncio
from typing import TypeVar

from broker_sched.client.session import ClientSession, Work
from broker_sched.model.errors import BrokerSchedError
from broker_sched.tasks.context import CANCEL_POLL_SECONDS, CURRENT

T = TypeVar("T")


def as_wait(work: Work[T]) -> Work[T]:
    """Makes the wait known to the caller's worker, and has a cancel of the caller's job end it.

    Outside a job it returns `work` as it is.
    """
    if (job := CURRENT.get(None)) is None:
        return work

    async def wait(session: ClientSession) -> T:
        waiting = asyncio.create_task(work(session))
        job._count_wait(1)
        try:
            while not (await asyncio.wait([waiting], timeout=CANCEL_POLL_SECONDS))[0]:
                if job.cancelled:
                    raise BrokerSchedError(f"the wait has ended, since job {job.id} is cancelled")
            return waiting.result()
        finally:
            waiting.cancel()
            job._count_wait(-1)

    return wait
