"""Plays the server for a durable function: time skips, and a script gives signals and children."""

import collections
import contextlib
import difflib
import functools
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

import msgspec

from broker_sched.app import App
from broker_sched.durable.children import ChildBuilder, is_workflow
from broker_sched.durable.playback import Key, Operation, Playback
from broker_sched.durable.running import policy_of, run_stretch, run_stretch_async
from broker_sched.hooks import Execution
from broker_sched.model import codec
from broker_sched.model.errors import ConfigError, nearest
from broker_sched.model.job import Job
from broker_sched.model.journal import (
    CHILDREN,
    Answer,
    Cancelled,
    Entry,
    EntryKind,
    Grant,
    read_suspension,
)
from broker_sched.model.outcome import Error, Outcome, describe
from broker_sched.model.retry import Retry
from broker_sched.model.states import Reason, State
from broker_sched.tasks.context import Stretch
from broker_sched.tasks.values import ANY, InvalidValue, ValueAdapter, replaced_leaves

_MOST_WAITS = 1000
_PLAY_AGAIN = Outcome(is_stale=True)


class Script(TypedDict, total=False):
    signals: Mapping[str, Sequence[Any]]
    """By name, the payloads that the waits get in turn. A wait with none left times out."""
    steps: Mapping[str, Any]
    """By a step's name: a result, an exception, or a function that gets the step's arguments."""
    cancel_at: str
    """The name of the step or wait at which the job is cancelled."""
    playback: bool
    """Whether the function runs again from the top after every step, and not only after waits."""
    on_step: Callable[[str], None]
    """Called with the name of each step, wait and child as it begins."""


class Rehearsal:
    """One job, from its first stretch to its last. It also stands in for the stretches' saver."""

    def __init__(
        self,
        app: App,
        execution: Execution,
        script: Script,
        *,
        met: set[str],
        run_child: Callable[[Job], Any],
        run_child_async: Callable[[Job], Awaitable[Any]],
    ) -> None:
        self.script = script
        self.met = met
        """The names of the steps that it and its children have come to."""
        self.skipped = 0.0
        """The seconds that its waits would have taken."""
        self.stretch = Stretch(id="0" * 16, is_cancelled=execution.job.cancelled)
        self._app, self._execution, self._task = app, execution, execution._task
        self._run_child, self._run_child_async = run_child, run_child_async
        self._signals = {
            name: _queue_of(name, all_) for name, all_ in script.get("signals", {}).items()
        }
        self._entries: list[Entry] = []
        self._earlier: dict[Key, object] = {}
        self._waits = 0
        self._plays_again = script.get("playback", False)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        while True:
            ending = run_stretch(self._task, self._begin(), self, (list(args), kwargs))
            if not self._goes_on(ending):
                return ending
            for entry, job in self._end_waits(ending):
                with self._ending(entry):
                    entry.value = self._result_of(job, self._run_child(job))

    async def call_async(self, /, *args: Any, **kwargs: Any) -> Any:
        while True:
            ending = await run_stretch_async(self._task, self._begin(), self, (list(args), kwargs))
            if not self._goes_on(ending):
                return ending
            for entry, job in self._end_waits(ending):
                with self._ending(entry):
                    entry.value = self._result_of(job, await self._run_child_async(job))

    def save(self, entries: Sequence[Entry]) -> None:
        self._entries += entries
        is_alone = len(self._playback._under_way) == 1  # Or a step beside it would run twice.
        if entries[0].kind is EntryKind.STEP and self._plays_again and is_alone:
            self._playback.leave(_PLAY_AGAIN)

    async def save_async(self, entries: Sequence[Entry]) -> None:
        self.save(entries)

    def _begin(self) -> Playback:
        client, entries = self._app._client(), list(self._entries)
        self._playback = _WatchedPlayback(
            self,
            Grant(Answer.GRANTED, length=len(entries), entries=entries),
            self.stretch,
            policy_of(self._task, self._execution._job.max_retries),
            ChildBuilder(client, self._app._registry.tasks),
            client._settings.max_result_size,
        )
        return self._playback

    def _goes_on(self, ending: Any) -> bool:
        visited = self._playback.visited
        missed = self._earlier.keys() - visited.keys()
        if missed and ending is _PLAY_AGAIN:  # A branch may only be slow. A whole stretch tells.
            self._plays_again = False
            return True
        self._plays_again = self.script.get("playback", False)
        for key in missed:
            raise _not_repeatable(f"it did not come to step {key.name!r} again")
        for key in (key for key, given in self._earlier.items() if given != visited[key]):
            raise _not_repeatable(f"step {key.name!r} got other arguments")
        self._earlier = {key: given for key, given in visited.items() if self._playback.knows(key)}
        if type(ending) is Outcome and ending.reason is Reason.CANCELLED:
            raise Cancelled
        return type(ending) is Outcome and (ending is _PLAY_AGAIN or ending.suspension is not None)

    def _end_waits(self, ending: Outcome) -> Iterator[tuple[Entry, Job]]:
        """Ends the waits that would end first. It yields the children that are to run."""
        if ending.suspension is None:
            return
        self._waits += 1
        if self._waits > _MOST_WAITS:
            raise AssertionError(f"the function has waited {_MOST_WAITS:,} times: use cancel_at")
        suspension = read_suspension(ending.suspension)
        if self.stretch.is_cancelled and not suspension.saw_cancel:
            return
        awaited = [self._entries[at] for at in suspension.awaited]
        if awaited[0].kind is EntryKind.START_OVER:
            self._earlier = {}
        elif signalled := [
            e for e in awaited if e.kind is EntryKind.SIGNAL and self._signals.get(e.name)
        ]:
            with self._ending(entry := signalled[0]):
                entry.value = msgspec.Raw(self._signals[entry.name].popleft())
        elif any(entry.kind in CHILDREN for entry in awaited):
            first = min(entry.position for entry in awaited if entry.kind in CHILDREN)
            later = self._entries[first:]
            for entry in [each for each in later if each.kind in CHILDREN and not each.finished_at]:
                yield from self._end_child(entry)
        elif timed := [entry for entry in awaited if entry.due_at is not None]:
            entry = min(timed, key=lambda each: each.due_at or 0)
            self.skipped += max((entry.due_at or 0) - self._playback.now(), 0)
            entry.finished_at = entry.due_at
            if entry.kind is EntryKind.SIGNAL:
                entry.error = Error("SignalTimeout", "")
        else:
            name = awaited[0].name
            raise AssertionError(f"it waits for signal {name!r} for ever: give one in `signals`")

    def _end_child(self, entry: Entry) -> Iterator[tuple[Entry, Job]]:
        request = codec.decode(entry.request)
        if entry.name in self.script.get("steps", {}):
            arguments = request.get("args", ()), request.get("kwargs", request.get("params", {}))
            stand_in = stand_in_for(self.script["steps"][entry.name])
            with self._ending(entry):
                entry.value = msgspec.Raw(ANY.dump(stand_in(*arguments[0], **arguments[1])))
        elif entry.kind is EntryKind.RUN:
            raise ConfigError(f"only a server runs a workflow: replace {entry.name!r} in `steps`")
        else:
            yield entry, msgspec.convert(request, Job)

    def _result_of(self, job: Job, value: Any) -> msgspec.Raw:
        task = self._app._registry.tasks.get(job.task)
        return msgspec.Raw((task.signature.result if task else ANY).dump(value))

    @contextlib.contextmanager
    def _ending(self, entry: Entry) -> Iterator[None]:
        entry.finished_at, entry.state = self._playback.now(), State.SUCCEEDED
        try:
            yield
        except (AssertionError, ConfigError):  # These are the test's own.
            raise
        except (Exception, Cancelled) as error:
            entry.state, entry.error = State.FAILED, describe(error)


class _WatchedPlayback(Playback):
    def __init__(self, rehearsal: Rehearsal, *args: Any) -> None:
        self._rehearsal = rehearsal
        self.visited: dict[Key, object] = {}
        """With the arguments of each step, as far as JSON can hold them."""
        self._arguments: object = None
        super().__init__(*args)

    def now(self) -> float:
        return time.time() + self._rehearsal.skipped

    def knows(self, key: Key) -> bool:
        return (key, 0) in self._entries

    def step(
        self, name: str, call: "functools.partial[Any]", adapter: ValueAdapter, policy: Retry | None
    ) -> Operation:
        self._arguments = [*map(_comparable, call.args), *map(_comparable, call.keywords.items())]
        if name in (replaced := self._rehearsal.script.get("steps", {})):
            call = functools.partial(stand_in_for(replaced[name]), *call.args, **call.keywords)
        return (yield from super().step(name, call, adapter, policy))

    def gather(self, name: str, given: Sequence[Any], *, return_exceptions: bool) -> Operation:
        jobs = [each.to_dict() if isinstance(each, Job) else each for each in given]
        self._arguments = [
            None
            if is_workflow(job) or not isinstance(job, Mapping)
            else _comparable([job.get(field) for field in ("task", "args", "kwargs")])
            for job in jobs
        ]
        return (yield from super().gather(name, given, return_exceptions=return_exceptions))

    @contextlib.contextmanager
    def _begin(self, family: str, name: str) -> Iterator[Key]:
        arguments, self._arguments = self._arguments, None
        script = self._rehearsal.script
        if self.ending is None and isinstance(name, str):
            self.visited[Key(family, name, self._occurrences[family, name])] = arguments
            self._rehearsal.met.add(name)
        with super()._begin(family, name) as key:
            if not self.knows(key):
                self.stretch.is_cancelled |= name == script.get("cancel_at")
                if "on_step" in script and not self.has_unseen_cancel():
                    script["on_step"](name)
            yield key


def refuse_misspelt_names(script: Script, met: set[str]) -> None:
    """A name in `steps` may be for another branch, so only one that is nearly met counts."""
    if (name := script.get("cancel_at")) and name not in met:
        raise AssertionError(f"the function never came to {name!r}{nearest(name, met)}")
    others = met - script.get("steps", {}).keys()
    for name in script.get("steps", {}).keys() - met:
        for near in difflib.get_close_matches(name, others, n=1, cutoff=0.8):
            raise AssertionError(f"`steps` has {name!r}, but the step that ran is {near!r}")


def stand_in_for(given: Any) -> Callable[..., Any]:
    is_error = issubclass(given if isinstance(given, type) else type(given), BaseException)

    def answer(*_: Any, **__: Any) -> Any:
        if is_error:
            raise given
        return given

    stand_in: Callable[..., Any] = given if callable(given) and not is_error else answer
    return stand_in


def _queue_of(name: str, payloads: Any) -> collections.deque[bytes]:
    if not isinstance(payloads, list | tuple):
        raise ConfigError(f"signals has a list of payloads for each name, as in {{{name!r}: [1]}}")
    return collections.deque(map(ANY.dump, payloads))


def _comparable(value: Any) -> object:
    try:
        # Writing would use up an iterator or a file.
        return ANY.to_data(replaced_leaves(value, lambda v: None if isinstance(v, Iterator) else v))
    except (InvalidValue, RecursionError):  # Such as a connection, which is made anew each time.
        return None


def _not_repeatable(what: str) -> AssertionError:
    return AssertionError(
        f"the function is not repeatable: on a playback {what}. Whatever may differ from one call "
        "to the next, such as the time, a random number or a query, belongs into a step"
    )
