"""The threads and the connection that a blocking client has in one process.

The process is somebody else's. So nothing here uses a pool of `concurrent.futures`, which refuses
work once the main thread has ended, and nothing holds a lock that a fork could inherit.
"""

import _thread
import asyncio
import contextlib
import contextvars
import functools
import os
import queue
import selectors
import socket
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from broker_sched import threads
from broker_sched.client.lending import LendingSession
from broker_sched.client.session import ClientSession, Work
from broker_sched.client.transport import PikaTransport
from broker_sched.loops import run_until_stopped
from broker_sched.model.errors import BrokerSchedError, BrokerUnavailable
from broker_sched.settings import Settings

T = TypeVar("T")

# Keeps a forked child from collecting what it inherited, which would close its parent's loop.
_inherited: list["Runtime"] = []


class AlreadyClosed(Exception):
    """Another thread closed the runtime before the work began, so a new one can do it."""


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__(threads.unpatched(selectors, "DefaultSelector")())

    async def getaddrinfo(self, host: Any, port: Any, **options: Any) -> Any:
        """Looks a name up on a thread of its own, or on this one if no thread can be had."""
        found: Future[Any] = Future()
        found.set_running_or_notify_cancel()

        def look_up() -> None:
            try:
                found.set_result(threads.unpatched(socket, "getaddrinfo")(host, port, **options))
            except Exception as error:
                found.set_exception(error)

        try:
            threads.start_daemon("broker-sched-resolver", look_up)
        except RuntimeError:
            look_up()
        return await asyncio.wrap_future(found)


class Runtime:
    """Runs a session on a thread of its own, so that heartbeats go on between calls."""

    def __init__(self, settings: Settings, queues: set[str]) -> None:
        """Raises `RuntimeError` if Python is too near its exit to run a thread."""
        if sys.is_finalizing():
            raise RuntimeError("Python is exiting")
        self._pid = os.getpid()
        self._is_closed = False
        self._callbacks: _CallbackThread | None = None
        self._finalizer: weakref.finalize[..., object] | None = None
        self._waiting: dict[object, Callable[[], object]] = {}
        """What ends each call's wait. Whoever takes it out calls it."""
        self._loop = _Loop()
        self.session = LendingSession(settings, queues, self._loop)
        try:
            threads.start_daemon("broker-sched-client", self._serve)
        except RuntimeError:
            self._loop.close()
            raise

    @property
    def is_usable(self) -> bool:
        """False after `close`, and in the child of a fork, which has none of the threads."""
        return self._pid == os.getpid() and not self._is_closed

    @property
    def is_own_thread(self) -> bool:
        """Whether the caller must not wait for the loop: it runs it, or has its connection."""
        return asyncio._get_running_loop() is self._loop or self.session.has_interrupted_a_borrower

    def run(self, work: Work[T], *, is_last: bool = False) -> T:
        """Blocks until the work is done, and returns its result."""
        call = object()
        wait, self._waiting[call] = threads.new_latch()
        started: list[asyncio.Task[T]] = []

        def start() -> None:
            if not self._is_closed or is_last:
                started.append(self._loop.create_task(work(self.session)))
                started[0].add_done_callback(lambda _: self._release(call))

        try:
            # The context is empty, or tasks that outlive this call would log as the caller's job.
            self._loop.call_soon_threadsafe(start, context=contextvars.Context())
        except RuntimeError:
            self._release(call)
        try:
            wait()
        except BaseException:  # After Ctrl-C, the work must not go on.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(lambda: started and started[0].cancel())
            raise
        if not started:
            raise AlreadyClosed
        if not started[0].done() or started[0].cancelled():
            raise BrokerSchedError("the client was closed during the call")
        return started[0].result()

    def submit(self, work: Work[T]) -> Future[T]:
        return contextvars.Context().run(
            asyncio.run_coroutine_threadsafe, work(self.session), self._loop
        )

    def run_then(self, work: Work[T], callback: Callable[[Future[T]], object]) -> None:
        """Calls `callback` on the callback thread when the work is done, unless this is closed."""

        async def make_thread(_: ClientSession) -> _CallbackThread:
            self._callbacks = self._callbacks or _CallbackThread()
            return self._callbacks

        callbacks = self._callbacks or self.run(make_thread)

        def queue_callback(ended: Future[T]) -> None:
            if not self._is_closed:
                callbacks.put(functools.partial(callback, ended))

        self.submit(work).add_done_callback(queue_callback)

    def close_with(self, owner: object) -> None:
        """Closes this when its owner is collected, or else when Python exits."""
        self._finalizer = weakref.finalize(owner, self.close, finish_callbacks=True)

    def close(self, *, finish_callbacks: bool = False) -> None:
        if self._pid != os.getpid() or sys.is_finalizing():  # Its thread does not run.
            _inherited.append(self)
        elif self.is_own_thread:  # The garbage collector runs on any thread.
            threads.start_daemon("broker-sched-closer", self.close)
        elif not self._is_closed:
            if self._callbacks is not None:
                self._callbacks.stop(wait=finish_callbacks)
            if self._finalizer is not None:
                self._finalizer.detach()
            self._is_closed = True
            self.run(lambda session: session.close(), is_last=True)
            wait, self._waiting[self] = threads.new_latch()
            self._loop.call_soon_threadsafe(self._loop.stop)
            wait()

    def _serve(self) -> None:
        try:
            run_until_stopped(self._loop)
        finally:
            for call in list(self._waiting):
                self._release(call)

    def _release(self, call: object) -> None:
        if release := self._waiting.pop(call, None):
            release()


class _CallbackThread:
    """Calls functions one after another."""

    def __init__(self) -> None:
        self._inbox = threads.unpatched(queue, "SimpleQueue")()
        self._thread_id = 0
        self._get_thread_id = threads.unpatched(_thread, "get_ident")
        threads.start_daemon("broker-sched-callbacks", self._serve)

    def put(self, call: Callable[[], object]) -> None:
        self._inbox.put(call)

    def stop(self, *, wait: bool) -> None:
        """Ends the thread after the calls that it has been given."""
        if wait and self._get_thread_id() != self._thread_id:
            until_reached, reach = threads.new_latch()
            self._inbox.put(reach)
            until_reached()
        self._inbox.put(None)

    def _serve(self) -> None:
        self._thread_id = self._get_thread_id()
        while call := self._inbox.get():
            with contextlib.suppress(SystemExit):  # It must not end the other callbacks.
                call()
            del call  # It holds the client.


def run_without_thread(settings: Settings, queues: set[str], work: Work[T]) -> T:
    """Does the work on the caller's thread, over a connection that is opened just for it."""
    if sys.is_finalizing():  # Nothing can be imported any more, and connecting needs that.
        raise BrokerUnavailable(
            "Python is shutting down: submit from an `atexit` handler at the latest"
        )
    session = ClientSession(settings, PikaTransport.connect, queues)
    callers_loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    loop = _Loop()
    try:
        return loop.run_until_complete(work(session))
    finally:
        loop.run_until_complete(session.close())
        loop.close()
        asyncio._set_running_loop(callers_loop)
