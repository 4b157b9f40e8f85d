"""One stretch of a durable function: which steps the journal answers, and which must run.

Each operation is a generator with no I/O. It yields what `steps.py` must do for it, so that the
same rules serve a `def` and an `async def`.
"""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, Protocol

import msgspec

from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import LONGEST_NAME, is_name
from broker_sched.model.journal import (
    INTERRUPTED,
    MOST_AWAITED,
    MOST_BYTES,
    MOST_ENTRIES,
    NOT_STARTED,
    Cancelled,
    Entry,
    EntryKind,
    Grant,
    SignalTimeout,
    StepFailed,
    Suspension,
)
from broker_sched.model.outcome import Error, Outcome, failure
from broker_sched.model.retry import GiveUp, Retry, Skip, backoff
from broker_sched.model.states import Reason, State
from broker_sched.tasks.context import Stretch
from broker_sched.tasks.failures import outcome_of
from broker_sched.tasks.values import ANY, InvalidValue, ValueAdapter, read_back

TOO_LONG = failure(
    Reason.TOO_LARGE,
    f"the function's journal is over its limit of {MOST_ENTRIES:,} entries or {MOST_BYTES:,} "
    "bytes. To go on for ever, call steps.start_over(...) now and then",
)

IN_STEP: ContextVar[str | None] = ContextVar("broker_sched.in_step", default=None)
"""The name of the step whose function is running."""


class Leave(BaseException):
    """Ends a stretch. It is no `Exception`, so that the function's handlers let it through."""


class Misuse(GiveUp):
    """The function uses its steps in a way that no retry can mend."""


class Call(NamedTuple):
    """Call a step's function, and send back its result or throw in its exception."""

    name: str
    function: Callable[[], Any]


class Save(NamedTuple):
    """Return once these entries are safe."""

    entries: Sequence[Entry]


class Linger(NamedTuple):
    """Let the steps finish that run beside this wait."""


class Stall(NamedTuple):
    """Take this long, unless the step is interrupted first."""

    seconds: float


class Hold(NamedTuple):
    """Before a failure from the journal, let other tasks play back what came before it."""

    failed_at: float
    was_raised: bool = False
    """Whether the function is known to have got this failure before."""


class Interrupted(BaseException):
    """Thrown into a `Call` or a `Save` that the function has cancelled."""


Operation = Generator[Call | Save | Linger | Stall | Hold, Any, Any]


class Key(NamedTuple):
    """What matches an operation with its entries, whatever its place in the function."""

    family: str
    name: str
    occurrence: int


class Child(NamedTuple):
    kind: EntryKind
    id: str
    request: bytes
    traceparent: str | None


class Children(Protocol):
    def build(self, given: Sequence[Any], ids: Sequence[str | None]) -> list[Child]:
        """Checks jobs and workflows. One with an id in `ids` gets that in place of its own."""

    def result_adapter(self, given: Any) -> ValueAdapter: ...


_STALL_MARGIN = 5
_INTERRUPTION = Error(INTERRUPTED, "the function cancelled the step's task")
_STATE_OF_REASON = {None: State.SUCCEEDED, Reason.NOT_NEEDED: State.SKIPPED}
_WORK = "step"
_FAMILIES: dict[str, str] = {EntryKind.SLEEP: "sleep", EntryKind.SIGNAL: "signal"}
_WAITS: dict[str, str] = {EntryKind.STEP: "retry", **_FAMILIES}


class Playback:
    def __init__(
        self, grant: Grant, stretch: Stretch, policy: Retry, children: Children, max_size: int
    ) -> None:
        """`policy` is for the steps that have none, and `max_size` limits each result."""
        self.ending: Outcome | None = None
        """Set once the stretch is over, whatever the function does next."""
        self.saw_cancel = False
        self.arguments: Entry | None = None
        """The entry with which the function has started over, if it has."""
        self.stretch = stretch
        self._policy, self._children, self._max_size = policy, children, max_size
        self._is_cancelled = grant.is_cancelled
        self._first, self._length = grant.first, grant.length
        self.is_abandoned = False
        self._is_closed = False
        self._bytes = 0
        self._entries: dict[tuple[Key, int], Entry] = {}
        self._told_of_cancel: set[str | None] = set()
        """The steps that have asked for a cancel and found one. None stands for the function."""
        self._beside_cancel: set[tuple[str, str]] = set()
        """What was under way when an operation got the cancel, and has not ended."""
        self._length_at_cancel = 0
        self._cancelled_at: Key | None = None
        self._occurrences: collections.Counter[tuple[str, str]] = collections.Counter()
        self._under_way: set[tuple[str, str]] = set()
        self._awaited: dict[Key, Entry] = {}
        self._began_at = self.now()
        for entry in grant.entries:
            self._load(entry)

    def _load(self, entry: Entry) -> None:
        key = Key(_FAMILIES.get(entry.kind, _WORK), entry.name, entry.occurrence)
        if entry.kind is EntryKind.START_OVER:
            self.arguments, self._first, self._bytes = entry, entry.position, 0
            self._entries.clear()
        elif entry.kind is not EntryKind.CANCEL:
            # A step that succeeded as it was interrupted keeps its result through a replay.
            if not (entry.is_void and self._has_succeeded(key)):
                self._entries[key, entry.item] = entry
        elif not entry.is_void:
            self._cancelled_at = key._replace(family=codec.decode(entry.value))
            self._length_at_cancel = entry.position
        self._bytes += size_of(entry)

    def _has_succeeded(self, key: Key) -> bool:
        entry = self._entry(key)
        return entry is not None and entry.kind is EntryKind.STEP and entry.state is State.SUCCEEDED

    def now(self) -> float:
        return time.time()

    def has_unseen_cancel(self) -> bool:
        return self._cancelled_at is None and (self._is_cancelled or self.stretch.hears_cancel())

    def tell_of_cancel(self) -> bool:
        """Answers `current_job().cancelled`."""
        step = IN_STEP.get()
        if is_cancelled := self.has_unseen_cancel() or (_WORK, step) in self._beside_cancel:
            self._told_of_cancel.add(step)
        return is_cancelled

    @property
    def ends_as_cancelled(self) -> bool:
        return self.saw_cancel or None in self._told_of_cancel

    # The operations

    def step(
        self, name: str, call: "functools.partial[Any]", adapter: ValueAdapter, policy: Retry | None
    ) -> Operation:
        with self._begin(_WORK, name) as key:
            entry = self._entry(key)
            is_due = entry is not None and entry.state is State.RETRYING and entry.finished_at
            if entry is None or is_due:
                yield from self._check(key, room=1, may_cancel=not self._is_before_cancelled_wait())
                attempt = 1 if entry is None else entry.attempt + int(codec.decode(entry.value))
                entry = yield from self._attempt(
                    key, attempt, call, adapter, policy or self._policy
                )
            elif entry.error is not None and entry.error.type == INTERRUPTED:
                # So that the function's timeout or task group interrupts it again.
                yield Stall(codec.decode(entry.value or b"0") + _STALL_MARGIN)
                self._leave_if_over()
            elif entry.error is not None and entry.finished_at is not None:
                yield Hold(entry.finished_at, was_raised=True)
            yield from self._wait(key, [entry])
            return _result_of(entry, adapter)

    def _is_before_cancelled_wait(self) -> bool:
        """A deploy may have added a step there, outside the `try` that expects the cancel."""
        if not self._is_cancelled or self._cancelled_at is not None:
            return False
        waits = [(key, entry) for (key, _), entry in self._entries.items() if _is_wait(entry)]
        # A step after a wait that has ended since is simply the next one of its branch.
        last_end = max((e.finished_at or 0 for _, e in waits if not _is_open(e)), default=0)
        return any(
            _is_open(entry)
            and entry.started_at >= last_end
            and self._occurrences[key.family, key.name] <= key.occurrence
            for key, entry in waits
        )

    def _interruption(self) -> dict[str, Any]:
        """Its value is how long the stretch has taken, since a timeout may span all its steps."""
        now = self.now()
        return {"finished_at": now, "value": _raw(now - self._began_at)}

    def _attempt(
        self, key: Key, attempt: int, call: Callable[[], Any], adapter: ValueAdapter, policy: Retry
    ) -> Operation:
        begun = {"begun_after": self._length, "started_at": self.now(), "attempt": attempt}
        try:
            value = yield Call(key.name, call)
        except Misuse:
            raise
        except Interrupted:
            outcome = Outcome(reason=Reason.NOT_RETRYABLE, error=_INTERRUPTION)
        except Exception as error:
            outcome = outcome_of(error, policy)
        else:
            outcome = self._outcome_of_value(value, adapter)
        has_retry = attempt <= policy.max_retries or not outcome.spends_retry
        end: dict[str, Any]
        if key.name in self._told_of_cancel:  # It may have stopped early, so it has no result.
            self._told_of_cancel.discard(key.name)
            yield from self._check(key, room=0)
            # A step beside it got the cancel first. With no entry, a playback would run this one.
            outcome, end, state = Outcome(), {"finished_at": self.now()}, State.CANCELLED
        elif outcome.reason in (Reason.EXCEPTION, Reason.TIMEOUT) and has_retry:
            delay = backoff(policy, attempt) if outcome.retry_after is None else outcome.retry_after
            # Its value says whether the attempt counts.
            end = {"due_at": self.now() + delay, "value": _raw(outcome.spends_retry)}
            state = State.RETRYING
        else:
            ended = {"finished_at": self.now(), "value": outcome.result}
            end = self._interruption() if outcome.error is _INTERRUPTION else ended
            state = _STATE_OF_REASON.get(outcome.reason, State.FAILED)
        entry = self._add(key, EntryKind.STEP, state, error=outcome.error, **begun, **end)
        try:
            yield Save([entry])
        except Interrupted:  # The function has not heard of that end, so no playback may.
            if state is not State.CANCELLED:
                end = self._interruption() | {"error": _INTERRUPTION}
                yield Save([self._add(key, EntryKind.STEP, State.FAILED, **begun, **end)])
            raise
        return entry

    def _outcome_of_value(self, value: Any, adapter: ValueAdapter) -> Outcome:
        try:
            result = adapter.dump(value)
            codec.check_limits(result, "step's result", self._max_size)
            read_back(result)
        except (InvalidJob, InvalidValue) as invalid:
            return failure(Reason.INVALID_RESULT, f"the result does not fit: {invalid}")
        return Outcome(msgspec.Raw(result))

    def wait(
        self, kind: EntryKind, name: str, due_at: Callable[[float], float | None]
    ) -> Operation:
        """A sleep, or the wait for a signal. `due_at` gives its end, from the present time."""
        with self._begin(_FAMILIES[kind], name) as key:
            if (entry := self._entry(key)) is None:
                yield from self._check(key, room=1)
                end = due_at(now := self.now())
                if kind is EntryKind.SLEEP and end is not None and end <= now:
                    entry = self._add(key, kind, State.SUCCEEDED, finished_at=now)
                else:
                    entry = self._add(key, kind, State.WAITING, due_at=end)
                yield Save([entry])
            yield from self._wait(key, [entry])
            if entry.error is not None:
                yield Hold(entry.finished_at or 0)
                raise SignalTimeout(f"no signal {name!r} came in time")
            return _result_of(entry, ANY)

    def gather(self, name: str, given: Sequence[Any], *, return_exceptions: bool) -> Operation:
        with self._begin(_WORK, name) as key:
            if missing := [item for item in range(len(given)) if not self._entry(key, item)]:
                yield from self._check(key, room=len(missing))
                yield from self._add_children(key, {item: given[item] for item in missing})
            entries = [self._entries[key, item] for item in range(len(given))]
            yield from self._wait(key, entries)
            results = []
            for entry, child in zip(entries, given, strict=True):
                try:
                    results.append(_result_of(entry, self._children.result_adapter(child)))
                except StepFailed as failed:
                    if not return_exceptions:
                        yield Hold(max(each.finished_at or 0 for each in entries))
                        raise
                    results.append(failed)
            return results

    def _add_children(self, key: Key, given: Mapping[int, Any]) -> Operation:
        """A child that a replay has struck out keeps its id, and so its own steps."""
        earlier = [self._entries.get((key, item)) for item in given]
        ids = [each.child_id if each and not _was_refused(each) else None for each in earlier]
        try:
            children = yield Call(key.name, lambda: self._children.build([*given.values()], ids))
        except InvalidJob as refusal:
            raise Misuse(f"step {key.name!r}: {refusal}") from None
        self._leave_if_over()
        if self._bytes + sum(len(child.request) for child in children) > MOST_BYTES:
            self.leave(TOO_LONG)
        begun_after = self._length
        yield Save(
            [
                self._add(
                    key,
                    child.kind,
                    State.WAITING,
                    item=item,
                    attempt=before.attempt + 1 if before and before.child_id == child.id else 1,
                    begun_after=begun_after,
                    child_id=child.id,
                    traceparent=child.traceparent,
                    request=msgspec.Raw(child.request),
                )
                for item, before, child in zip(given, earlier, children, strict=True)
            ]
        )

    def start_over(self, dump_arguments: Callable[[], bytes]) -> Operation:
        with self._begin(_WORK, str(EntryKind.START_OVER)) as key:
            yield from self._check(key, room=0)
            if self.saw_cancel:
                raise Cancelled
            if len(self._under_way) > 1:
                raise Misuse("start_over cannot run beside other steps")
            try:
                value = msgspec.Raw(dump_arguments())
                codec.check_limits(bytes(value), "arguments", self._max_size)
            except InvalidJob as refusal:
                raise Misuse(f"start_over: {refusal}") from None
            entry = self._add(
                key, EntryKind.START_OVER, State.SUCCEEDED, value=value, finished_at=self.now()
            )
            yield Save([entry])
            self._awaited = {key: entry}
            self.leave(self.suspension())

    # What they share

    @contextlib.contextmanager
    def _begin(self, family: str, name: str) -> Iterator[Key]:
        self._leave_if_over()
        if not is_name(name) or not name.isprintable():
            raise Misuse(
                f"a step needs a name first, of 1 to {LONGEST_NAME} printable characters, "
                f"not {repr(name)[:60]}"
            )
        if (outer := IN_STEP.get()) is not None:
            raise Misuse(f"step {outer!r} uses steps itself, which a playback would skip: {name!r}")
        if (family, name) in self._under_way:
            raise Misuse(f"steps that run side by side need distinct names, but two are {name!r}")
        key = Key(family, name, self._occurrences[family, name])
        self._occurrences[family, name] += 1
        if key == self._cancelled_at:
            self.saw_cancel = True
            raise Cancelled
        self._under_way.add((family, name))
        try:
            yield key
        finally:
            self._under_way.discard((family, name))
            self._beside_cancel.discard((family, name))

    def _entry(self, key: Key, item: int = 0) -> Entry | None:
        entry = self._entries.get((key, item))
        return None if entry is None or entry.is_void else entry

    def _check(self, key: Key, *, room: int, may_cancel: bool = True) -> Operation:
        """Comes before anything that the journal does not answer."""
        self._leave_if_over()
        if may_cancel and self.has_unseen_cancel():
            self._cancelled_at, self._length_at_cancel, self.saw_cancel = key, self._length, True
            self._beside_cancel = set(self._under_way)
            end = {"finished_at": self.now(), "value": _raw(key.family)}
            yield Save([self._add(key, EntryKind.CANCEL, State.CANCELLED, **end)])
            raise Cancelled
        if room and (self._length - self._first + room > MOST_ENTRIES or self._bytes > MOST_BYTES):
            self.leave(TOO_LONG)

    def _wait(self, key: Key, entries: Sequence[Entry]) -> Operation:
        """Leaves the function, unless all these entries have ended."""
        unfinished = [entry for entry in entries if _is_open(entry)]
        if not unfinished:
            return
        yield from self._check(key, room=0)
        entry = unfinished[0]
        if entry.position < self._length_at_cancel or entry.state is State.CANCELLED:
            raise Cancelled  # It was under way beside the one that got it.
        if len(self._awaited) == MOST_AWAITED:
            raise Misuse(f"at most {MOST_AWAITED} waits run side by side: use gather for children")
        self._awaited[key] = entry
        try:
            yield Linger()
        except BaseException:  # Its task was cancelled.
            if self.ending is None:
                del self._awaited[key]
            raise
        self._leave_if_over()
        self.leave(self.suspension())

    def _add(self, key: Key, kind: EntryKind, state: State, **fields: Any) -> Entry:
        fields = {"begun_after": self._length, "started_at": self.now()} | fields
        entry = Entry(
            position=self._length,
            kind=kind,
            name=key.name,
            occurrence=key.occurrence,
            state=state,
            **fields,
        )
        self._length += 1
        self._bytes += size_of(entry)
        if kind is not EntryKind.CANCEL:
            self._entries[key, entry.item] = entry
        return entry

    def suspension(self) -> Outcome:
        first = next(iter(self._awaited.values()))
        # A wait that began before another branch got the cancel gets it on the next playback.
        is_cancel_due = any(e.position < self._length_at_cancel for e in self._awaited.values())
        suspension = Suspension(
            stretch=self.stretch.id,
            length=self._length,
            awaited=[entry.position for entry in self._awaited.values()],
            waiting_for=f"{_WAITS.get(first.kind, 'child')} {first.name}",
            saw_cancel=self._cancelled_at is not None and not is_cancel_due,
        )
        return Outcome(suspension=codec.encode(suspension).decode())

    def leave(self, ending: Outcome) -> NoReturn:
        """The first ending counts, except that any trouble overrules a wait."""
        if self.ending is None or self.ending.suspension:
            self.ending = ending
        raise Leave

    def abandon(self) -> None:
        """The worker ends the stretch, so a step that is interrupted now is to run again."""
        self.is_abandoned = self._is_closed = True

    def close(self) -> None:
        """The function has ended, so a task or thread that it has left behind begins no step."""
        self._is_closed = True

    def _leave_if_over(self) -> None:
        if self.stretch.is_lost:
            self.leave(Outcome(is_stale=True))
        if self.ending is not None or self._is_closed:
            raise Leave


def size_of(entry: Entry) -> int:
    error = entry.error or _NO_ERROR
    return len(entry.value) + len(entry.request) + len(error.message) + len(error.traceback or "")


_NO_ERROR = Error("", "")


def _raw(value: Any) -> msgspec.Raw:
    return msgspec.Raw(codec.encode(value))


def _is_open(entry: Entry) -> bool:
    return entry.finished_at is None or entry.state is State.CANCELLED


def _is_wait(entry: Entry) -> bool:
    return not entry.is_void and (entry.kind is not EntryKind.STEP or entry.state is State.RETRYING)


def _was_refused(entry: Entry) -> bool:
    return entry.error is not None and entry.error.type == NOT_STARTED


def _result_of(entry: Entry, adapter: ValueAdapter) -> Any:
    """It goes through JSON the first time too, so that every playback gets the same."""
    if (error := entry.error) is not None:
        if entry.kind is EntryKind.STEP and entry.state is State.SKIPPED:
            raise Skip(error.message)
        failed = StepFailed(entry.name, error.type, error.message)
        if error.traceback:
            failed.add_note(f"\nIn the step:\n{error.traceback.rstrip()}")
        raise failed
    try:
        return adapter.load(codec.decode(entry.value or b"null"))
    except InvalidValue as invalid:
        cause = f"the stored result of step {entry.name!r} does not fit its hint: {invalid}"
        raise Misuse(cause) from None
