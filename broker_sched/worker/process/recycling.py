"""Recycling: a worker process makes way for a fresh one after so many jobs or so much memory."""

import asyncio
import contextlib
import logging

from broker_sched.worker.execute.slots import Slots

log = logging.getLogger("broker_sched.worker")


async def until_limit_reached(slots: Slots, max_megabytes: int | None) -> None:
    """Returns when the process should be recycled, which is never if it has no limit."""
    if slots.max_starts is None and max_megabytes is None:
        await asyncio.Future()
    while slots.starts != slots.max_starts:
        await asyncio.sleep(0.5 if max_megabytes else 0.05)
        # Not before its first job, or a limit below an idle process's size would let none run.
        if max_megabytes and slots.starts:
            used = await asyncio.to_thread(_used_megabytes)
            if used > max_megabytes:
                log.info("recycling at %d MB", used)
                return
    log.info("recycling after %d jobs", slots.starts)


def _used_megabytes() -> float:
    """The memory of this process and its children, in which the jobs with a timeout run."""
    import psutil

    total = 0
    worker = psutil.Process()
    for process in [worker, *worker.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info()  # Pages that they share count once.
            total += getattr(memory, "pss", memory.uss)
    return total / 1e6
