"""Keeps a process's signal handlers and sockets from the processes that it forks.

A task may fork, as `multiprocessing` does, and so may a program that submits jobs. Python's hooks
for that are registered only once there is something to keep back.
"""

import functools
import os
import signal
import socket
import threading
import weakref
from collections.abc import Iterable
from typing import Any

_handlers: dict[int, tuple[Any, Any]] = {}
"""By signal: our handler, and the one that a plain Python program would have."""
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_forking = threading.local()


def keep_back_handlers(numbers: Iterable[int]) -> None:
    """Has forks start with Python's default for these signals, not with their present handlers.

    Else a SIGTERM would not end such a child, and would reach its parent through the event loop's
    wake-up descriptor.
    """
    if not _handlers:
        os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset_handlers)
    for number in numbers:
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        _handlers[number] = signal.getsignal(number), default


def keep_back_socket(sock: socket.socket) -> None:
    """Has forks close their copy. It would keep the connection open after this process's death."""
    _close_sockets_in_forks()
    _sockets.add(sock)


@functools.cache
def _close_sockets_in_forks() -> None:
    os.register_at_fork(after_in_child=_close_sockets)


def _close_sockets() -> None:
    for sock in list(_sockets):
        # Not `close`, which under gevent would have a thread act that the fork left behind.
        if (descriptor := sock.detach()) >= 0:
            os.close(descriptor)
    _sockets.clear()


def _block() -> None:
    """A signal must wait until the child has its own handlers."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _handlers)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_handlers() -> None:
    for number, (ours, default) in _handlers.items():
        if signal.getsignal(number) == ours:  # A task's own handler is passed on, as ever.
            signal.signal(number, default)
    signal.set_wakeup_fd(-1)
    _unblock()
