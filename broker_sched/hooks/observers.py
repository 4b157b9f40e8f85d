"""Calls the observing hooks so that none can fail, slow or stop a job."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from broker_sched.hooks.loading import HOOKS, Implementation, Plugins
from broker_sched.hooks.subjects import job_event
from broker_sched.model.states import State
from broker_sched.protocol.events import Event
from broker_sched.settings import MIB

log = logging.getLogger("broker_sched.plugins")

_MOST_BYTES = 32 * MIB
_CALL_BYTES = 1000
_LAST_CALLS_TIMEOUT = 10
_ON_END = {
    State.SUCCEEDED: ("on_success",),
    State.RETRYING: ("on_failure", "on_retry"),
    State.FAILED: ("on_failure", "on_dead_letter"),
    State.CANCELLED: ("on_cancel",),
}


class Observers:
    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._inbox: queue.SimpleQueue[tuple[Callable[[], None], int] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._added = self._done = self._dropped = 0
        self._warned_at = -float("inf")

    @functools.cached_property
    def _hooks(self) -> dict[str, list[Implementation]]:
        """Read at the first use, so that it leaves out the plugins that declined in `activate`."""
        return {hook: self._plugins.implementations(hook) for hook in HOOKS}

    @functools.cached_property
    def states(self) -> set[State]:
        """The ends of an attempt that some plugin observes."""
        return {state for state, hooks in _ON_END.items() if any(map(self.watch, hooks))}

    def watch(self, hook: str) -> bool:
        """Returns whether any plugin implements the hook."""
        return bool(self._hooks[hook])

    def tell(self, hook: str, subject: object) -> None:
        """Calls a hook now, on the caller's thread, and logs what it raises."""
        for plugin, function in self._hooks[hook]:
            try:
                function(subject)
            except BaseException:  # Not even its sys.exit may cost a job.
                log.exception("plugin %r failed in %s", plugin, hook)

    def tell_later(self, hook: str, subject: object, size: int) -> None:
        self._later(lambda: self.tell(hook, subject), size)

    def ended(self, event: Event, meta: dict[str, Any] | None, size: int) -> None:
        def tell() -> None:
            subject = job_event(event, meta)
            for hook in _ON_END[event.state]:
                self.tell(hook, subject)

        self._later(tell, size + len(event.result) + (16_000 if event.error else 0))

    def close(self) -> None:
        """Blocks while the last calls are made."""
        if self._thread is not None:
            self._inbox.put(None)
            self._thread.join(_LAST_CALLS_TIMEOUT)
            if self._thread.is_alive():
                log.warning("observers did not finish their last calls in time")

    def _later(self, call: Callable[[], None], size: int) -> None:
        """Queues a call, or drops it if too many wait. Only one thread may call this."""
        if self._added - self._done > _MOST_BYTES:
            self._dropped += 1
            if time.monotonic() > self._warned_at + 60:
                self._warned_at = time.monotonic()
                log.warning("observers cannot keep up; calls dropped so far: %d", self._dropped)
            return
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._serve, name="broker-sched-observers", daemon=True
            )
            self._thread.start()
        self._added += size + _CALL_BYTES
        self._inbox.put((call, size + _CALL_BYTES))

    def _serve(self) -> None:
        for call, size in iter(self._inbox.get, None):
            call()
            self._done += size
