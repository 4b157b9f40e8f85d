"""A cache in which threads that miss the same key share one computation."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import monotonic
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_ENTRIES = 1000


@dataclass
class _Entry(Generic[T]):
    value: Future[T] = field(default_factory=Future)
    expires_at: float = float("inf")


class Cache(Generic[T]):
    def __init__(self, seconds_to_keep: Callable[[T], float]) -> None:
        self._seconds_to_keep = seconds_to_keep
        self._entries: dict[Hashable, _Entry[T]] = {}
        self._lock = threading.Lock()

    def peek(self, key: Hashable) -> T | None:
        entry = self._unexpired(key)
        return None if entry is None else entry.value.result()

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            found = self._unexpired(key)
            if found is None:
                self._entries.pop(key, None)
                if len(self._entries) >= _MOST_ENTRIES:
                    del self._entries[next(iter(self._entries))]
                entry = self._entries[key] = _Entry()
        if found is not None:
            return found.value.result()
        try:
            value = compute()
        except BaseException:
            entry.expires_at = -float("inf")
            # The waiting threads get another exception, since this one may be a Ctrl-C.
            entry.value.set_exception(RuntimeError("the shared computation failed"))
            raise
        entry.expires_at = monotonic() + self._seconds_to_keep(value)
        entry.value.set_result(value)
        return value

    def _unexpired(self, key: Hashable) -> _Entry[T] | None:
        entry = self._entries.get(key)
        return entry if entry is not None and entry.expires_at > monotonic() else None
