"""Drops what pika logs about our connections, and leaves the host's own use of pika alone.

pika writes twenty lines for a connection, tracebacks for a loss that we report in one line, and
credentials at debug level.
"""

import asyncio
import logging
import weakref

_our_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


def silence_pika_on(loop: asyncio.AbstractEventLoop) -> None:
    _our_loops.add(loop)
    # A logger's filter does not see the records of its children, so each needs it.
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("pika."):
            logging.getLogger(name).addFilter(_is_not_ours)


def _is_not_ours(_: logging.LogRecord) -> bool:
    return asyncio._get_running_loop() not in _our_loops
