"""Runs one test on both clients."""

import inspect

import pytest

from broker_sched import AsyncClient, AsyncJobHandle, AsyncRunHandle
from broker_sched.loops import LoopThread


class _Awaited:
    """Makes an async client or handle look like the blocking one."""

    def __init__(self, target, thread):
        self._target = target
        self._thread = thread

    def __getattr__(self, name):
        value = getattr(self._target, name)
        return (lambda *a, **k: self._wrap(value(*a, **k))) if callable(value) else value

    def _wrap(self, value):
        if inspect.iscoroutine(value):
            value = self._thread.run(value)
        if isinstance(value, list):
            return [self._wrap(item) for item in value]
        return (
            _Awaited(value, self._thread)
            if isinstance(value, AsyncJobHandle | AsyncRunHandle)
            else value
        )


def _blocking(lab, **settings):
    return lab.new_client(**settings)


def _asynchronous(lab, **settings):
    thread = LoopThread("test")
    lab.callback(thread.stop)
    client = _Awaited(AsyncClient(**lab.settings | settings), thread)
    lab.callback(client.close)
    return client


either_client = pytest.mark.parametrize(
    "make", [_blocking, _asynchronous], ids=["pika", "aio-pika"]
)
