"""Picks who advises on a job: the caller, the cache, the model or the rules."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from broker_sched.hooks import Submission
from broker_sched_triage import rules
from broker_sched_triage.cache import Memo
from broker_sched_triage.decision import Advice, Source
from broker_sched_triage.facts import Case, deadline_of, payload_of, starts_in
from broker_sched_triage.queue_load import Gauge, Load
from broker_sched_triage.settings import Settings

if TYPE_CHECKING:
    from broker_sched_triage.chat import Chat

_KEEP = 30
_LATER = 60


@dataclass
class Batch:
    """What holds for all jobs of one submit, however long it takes."""

    adviser: "Adviser"
    has_called: bool = False
    loads: dict[str, Load | None] = field(default_factory=dict)
    answers: dict[Hashable, Advice | str] = field(default_factory=dict)


class Adviser:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._gauge = Gauge(settings.timeout)
        self._answers = Memo[Advice | str](lambda _: _KEEP)
        self._chat: Chat | None = None
        self._starting = threading.Lock()

    def advise(self, submission: Submission, batch: Batch, priority: int) -> tuple[Source, Advice]:
        if submission.has_own_priority:
            return "caller", Advice("NORMAL", priority, "the caller set the priority", None, [])
        job = submission.job
        case = Case(job.task, job.queue or "default", priority, deadline_of(job), None)
        if starts_in(job) > _LATER:
            return "rules", rules.advise(case, "it starts later, when the load will be another")
        if case.queue not in batch.loads:
            batch.loads[case.queue] = self._gauge.read(submission, case.queue)
        case = case._replace(load=batch.loads[case.queue])
        if not self._settings.api_key:
            return "rules", rules.advise(case, "no API key is set")
        if not self._settings.payload_tasks.isdisjoint((job.task, "*")):
            case = case._replace(payload=payload_of(job))
        had_called = batch.has_called
        answer = self._answer((submission.namespace, case.likeness()), case, batch)
        if isinstance(answer, str):
            return "rules", rules.advise(case, answer)
        return "cache" if batch.has_called == had_called else "model", answer

    def _answer(self, key: Hashable, case: Case, batch: Batch) -> Advice | str:
        chat = self._started()

        def call() -> Advice | str:
            batch.has_called = True
            return chat.ask(case)

        if key not in batch.answers:
            excuse = "this submit has had its one call" if batch.has_called else None
            if excuse := chat.excuse() or excuse:
                batch.answers[key] = self._answers.peek(key) or excuse
            else:
                batch.answers[key] = self._answers.get(key, call)
        return batch.answers[key]

    def _started(self) -> "Chat":
        with self._starting:
            if self._chat is None:
                # Late, since plugins may be loaded on an event loop, and httpx is slow to import.
                from broker_sched_triage.chat import Chat

                self._chat = Chat(self._settings)
            return self._chat
