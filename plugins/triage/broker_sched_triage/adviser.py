"""Picks who advises on a job: the caller, the cache, the model or the rules."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from broker_sched.hooks import Submission
from broker_sched_triage import rules
from broker_sched_triage.cache import Cache
from broker_sched_triage.decision import Advice, Source, priority_of
from broker_sched_triage.facts import JobFacts, deadline_of, payload_of, starts_in
from broker_sched_triage.queue_load import LoadReader, QueueLoad
from broker_sched_triage.settings import Settings

if TYPE_CHECKING:
    from broker_sched_triage.chat import Chat

_CACHE_SECONDS = 30
# Today's load says nothing about a job that starts more than this many seconds from now.
_FAR_START = 60


@dataclass
class Batch:
    """What the jobs of one submit share. Unlike the caches, it does not expire meanwhile."""

    adviser: "Adviser"
    has_called: bool = False
    loads: dict[str, QueueLoad | None] = field(default_factory=dict)
    answers: dict[Hashable, Advice | str] = field(default_factory=dict)


class Adviser:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._load_reader = LoadReader(settings.timeout)
        self._answers = Cache[Advice | str](lambda _: _CACHE_SECONDS)
        self._chat: Chat | None = None
        self._chat_lock = threading.Lock()

    def advise(self, submission: Submission, batch: Batch, priority: int) -> tuple[Source, Advice]:
        if submission.has_own_priority:
            return "caller", Advice("NORMAL", priority, "the caller set the priority", None, [])
        job = submission.job
        facts = JobFacts(job.task, job.queue or "default", priority, deadline_of(job), None)
        if starts_in(job) > _FAR_START:
            return "rules", rules.advise(facts, "it starts later, when the load will be another")
        if facts.queue not in batch.loads:
            batch.loads[facts.queue] = self._load_reader.read(submission, facts.queue)
        facts = facts._replace(load=batch.loads[facts.queue])
        if not self._settings.api_key:
            return "rules", rules.advise(facts, "no API key is set")
        if not self._settings.payload_tasks.isdisjoint((job.task, "*")):
            facts = facts._replace(payload=payload_of(job))
        had_called = batch.has_called
        answer = self._answer((submission.namespace, facts.cache_key()), facts, batch)
        if isinstance(answer, str):
            return "rules", rules.advise(facts, answer)
        if rules.is_urgent(facts) and priority_of(answer, priority) < priority:
            return "rules", rules.advise(facts, "the model would have lowered its priority")
        source: Source = "cache" if batch.has_called == had_called else "model"
        return source, answer

    def _answer(self, key: Hashable, facts: JobFacts, batch: Batch) -> Advice | str:
        """Returns the model's advice, fresh or cached, or else the reason why there is none."""
        chat = self._get_chat()

        def call() -> Advice | str:
            batch.has_called = True
            return chat.ask(facts)

        if key not in batch.answers:
            why_not = chat.backoff_reason()
            if not why_not and batch.has_called:
                why_not = "this submit has had its one call"
            if why_not:
                batch.answers[key] = self._answers.peek(key) or why_not
            else:
                batch.answers[key] = self._answers.get(key, call)
        return batch.answers[key]

    def _get_chat(self) -> "Chat":
        with self._chat_lock:
            if self._chat is None:
                # Imported late: httpx is slow to import, and plugins may load on an event loop.
                from broker_sched_triage.chat import Chat

                self._chat = Chat(self._settings)
            return self._chat
