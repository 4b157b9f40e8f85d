"""Outwaits a database that is locked, full or away."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from broker_sched.store.database import StoreUnavailable

T = TypeVar("T")

log = logging.getLogger("broker_sched.server")


async def patiently(transaction: Callable[[], Awaitable[T]]) -> T:
    pause = 0.1
    while True:
        try:
            return await transaction()
        except StoreUnavailable as error:
            log.error("the database failed (%s); trying again in %g s", error, pause)
        await asyncio.sleep(pause)
        pause = min(pause * 2, 5)
