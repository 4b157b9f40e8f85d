"""Threads of the operating system, also where gevent has made `threading` start greenlets.

A greenlet will not do for an event loop. Every other greenlet would see that loop as its own
running one, and a fork would take it along.
"""

import _thread
import contextlib
import socket
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any


def are_greenlets() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def unpatched(module: ModuleType, name: str) -> Any:
    """Returns a member of the standard library as it was before gevent replaced it."""
    if (monkey := sys.modules.get("gevent.monkey")) is not None:
        return monkey.get_original(module.__name__, name)
    return getattr(module, name)


def start_daemon(name: str, target: Callable[[], object]) -> None:
    """Raises `RuntimeError` if Python starts no thread, as while it exits."""
    if are_greenlets():
        unpatched(_thread, "start_new_thread")(target, ())
    else:
        threading.Thread(target=target, name=name, daemon=True).start()


def new_latch() -> tuple[Callable[[], object], Callable[[], object]]:
    """Returns two functions, each to be called once: the first waits until the second is called.

    The wait lets other greenlets run.
    """
    if not are_greenlets():
        lock = threading.Lock()
        lock.acquire()
        return lock.acquire, lock.release
    # gevent's own locks take a wait for another thread to be a deadlock, if nothing else waits.
    reader, writer = socket.socketpair()

    def wait() -> None:
        with reader:
            reader.settimeout(None)
            reader.recv(1)

    def release() -> None:
        with writer, contextlib.suppress(OSError):  # The waiter may have given up.
            writer.shutdown(socket.SHUT_WR)

    return wait, release
