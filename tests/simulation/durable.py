"""A durable function that the simulation moves on one effect at a time, by the real rules."""

import collections
import contextlib
import functools
import itertools

import msgspec

from broker_sched import Cancelled, Retry, SignalTimeout, StepFailed
from broker_sched.durable.playback import Call, Child, Leave, Playback, Save
from broker_sched.model import codec
from broker_sched.model.job import Job
from broker_sched.model.journal import Checkpoint, Claim, EntryKind
from broker_sched.model.outcome import Outcome, failure
from broker_sched.model.states import Reason
from broker_sched.protocol.events import pack_checkpoints
from broker_sched.protocol.message import persistent
from broker_sched.tasks.values import ANY
from tests.simulation.servers import NAMES


class Functions:
    """What the durable functions of one history share."""

    def __init__(self, fleet, chance):
        self.fleet = fleet
        self.chance = chance
        self.safe = collections.defaultdict(set)
        """By job and step, the stretches whose success the broker has confirmed."""
        self.holders = {}
        self._numbers = itertools.count()

    def claim(self, delivery):
        stretch, attempt = delivery.stretch, delivery.job_headers.attempt
        stretch.id = f"{next(self._numbers):016x}"
        counters = stretch.generation, attempt, stretch.restarts
        return Claim(delivery.id, stretch.id, *counters)

    def begin(self, delivery, grant):
        self.holders[delivery.id] = delivery.stretch.id
        return Stretch(self, delivery, grant)

    def work(self, given):
        """A step's function. Its result says what it was computed from."""
        if self.chance.random() < 0.15:
            raise ValueError("it failed")
        return [given, next(self._numbers)]

    def build(self, given, ids):
        ids = [its or f"c{next(self._numbers)}" for its in ids]
        return [
            Child(EntryKind.JOB, its, codec.encode(Job(task, id=its)), None)
            for task, its in zip(given, ids, strict=True)
        ]

    def result_adapter(self, given):
        return ANY


class Stretch:
    def __init__(self, functions, delivery, grant):
        self._functions = functions
        self._id = delivery.id
        self._stretch = delivery.stretch
        self._playback = Playback(grant, delivery.stretch, Retry(1, jitter=False), functions, 999)
        self._playback.now = lambda: functions.fleet.now
        self._function = self._run()
        self._go_on = functools.partial(self._function.send, None)

    def advance(self):
        """Carries out one effect. Returns the outcome if the stretch has ended."""
        try:
            effect = self._go_on()
        except (StopIteration, Cancelled, Leave, StepFailed) as end:
            return self._playback.ending or _outcome(self._playback, end)
        self._go_on = functools.partial(self._function.send, None)
        if isinstance(effect, Save):
            self._save(effect.entries)
        elif isinstance(effect, Call):
            if self._is_holder:
                earlier = self._functions.safe[self._id, effect.name]
                assert not earlier, f"step {effect.name} of {self._id} has run again"
            try:
                self._go_on = functools.partial(self._function.send, effect.function())
            except ValueError as error:
                self._go_on = functools.partial(self._function.throw, error)
        return None

    @property
    def _is_holder(self):
        return self._functions.holders[self._id] == self._stretch.id

    def _save(self, entries):
        for entry in entries:
            body = pack_checkpoints([codec.encode(Checkpoint(self._id, self._stretch.id, entry))])
            self._functions.fleet.publish(persistent(NAMES.events, "", body))
            if entry.kind is EntryKind.STEP and entry.error is None and self._is_holder:
                self._functions.safe[self._id, entry.name].add(self._stretch.id)

    def _run(self):
        playback = self._playback
        try:
            value = yield from self._step("b", (yield from self._step("a", None)))
            with contextlib.suppress(SignalTimeout):
                yield from playback.wait(EntryKind.SIGNAL, "go", lambda now: now + 5)
            tasks = ["plain"] if self._id.startswith("c") else ["one", "durable"]
            yield from playback.gather("children", tasks, return_exceptions=True)
            yield from self._step("c", value)
        except Cancelled:
            yield from playback.wait(EntryKind.SLEEP, "pause", lambda now: now + 1)
            yield from self._step("undo", None)
            raise

    def _step(self, name, given):
        call = functools.partial(self._functions.work, given)
        result = yield from self._playback.step(name, call, ANY, None)
        assert result[0] == given, f"the journal of {self._id} mixes two executions"
        return result


def _outcome(playback, end):
    if isinstance(end, StepFailed):
        return failure(Reason.NOT_RETRYABLE, str(end))
    if playback.saw_cancel:
        return failure(Reason.CANCELLED, "it was cancelled")
    return Outcome(msgspec.Raw(b"[1,2,3]"))
