"""When a worker process should make way for a fresh one."""

import asyncio
import contextlib
import logging

from broker_sched.worker.execute.slots import Slots

log = logging.getLogger("broker_sched.worker")


async def until_worn_out(slots: Slots, max_megabytes: int | None) -> None:
    if slots.most_starts is None and max_megabytes is None:
        await asyncio.Future()
    while slots.starts != slots.most_starts:
        await asyncio.sleep(0.5 if max_megabytes else 0.05)
        # Not before its first job, or a limit below an idle process's size would let none run.
        if max_megabytes and slots.starts:
            used = await asyncio.to_thread(_megabytes)
            if used > max_megabytes:
                log.info("recycling at %d MB", used)
                return
    log.info("recycling after %d jobs", slots.starts)


def _megabytes() -> float:
    """With its child processes, where the jobs that have a timeout run."""
    import psutil

    total = 0
    for process in (this := psutil.Process(), *this.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info()  # Pages that they share count once.
            total += getattr(memory, "pss", memory.uss)
    return total / 1e6
