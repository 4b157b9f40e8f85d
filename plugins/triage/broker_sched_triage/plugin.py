"""The plugin's hook, which sets a job's priority before it is submitted."""

import logging
import os
from typing import Any

import msgspec

from broker_sched import Priority
from broker_sched.hooks import Submission, hookimpl
from broker_sched_triage import rules
from broker_sched_triage.adviser import Adviser, Batch
from broker_sched_triage.decision import decide
from broker_sched_triage.facts import JobFacts, deadline_of
from broker_sched_triage.settings import load_settings

log = logging.getLogger("broker_sched.triage")


class Triage:
    """The triage plugin. Its keyword arguments are settings, in lower case with no prefix."""

    def __init__(self, **settings: Any) -> None:
        self._settings = load_settings(settings)
        self._advisers: dict[int, Adviser] = {}
        """By process id: after a fork, nobody would finish a call that was under way."""

    @hookimpl
    def before_submit(self, submission: Submission) -> None:
        if (pid := os.getpid()) not in self._advisers:
            self._advisers.setdefault(pid, Adviser(self._settings))
        adviser = self._advisers[pid]
        batch = submission.batch.setdefault("triage", Batch(adviser))
        if batch.adviser is not adviser:  # The app's own Triage has run before the installed one.
            return
        job = submission.job
        priority = int(job.priority or Priority.MEDIUM)
        try:
            source, advice = adviser.advise(submission, batch, priority)
        except Exception as error:  # A failure of triage must not fail the submit.
            log.exception("the rules decide for task %r", job.task)
            facts = JobFacts(job.task, job.queue or "default", priority, deadline_of(job), None)
            source, advice = "rules", rules.advise(facts, f"triage met {type(error).__name__}")
        decision = decide(source, advice, priority)
        meta = (job.meta or {}) | {"triage": decision}
        decided = msgspec.structs.replace(job, priority=decision["priority"], meta=meta)
        if len(msgspec.json.encode(decided)) <= submission.max_job_size:
            submission.job = decided
        else:
            log.warning("job %r is left as it is: with a decision it would be too large", job.id)
