"""What is known about a job when it is submitted: all that the model or the rules get."""

import json
import time
from collections.abc import Hashable
from datetime import datetime
from typing import NamedTuple

from broker_sched import Job
from broker_sched.hooks import mask
from broker_sched_triage.queue_load import QueueLoad

# In bytes, since no token is shorter than one. They keep the prompt under 500 tokens.
_LONGEST_TASK = 60
_LONGEST_PAYLOAD = 160


class JobFacts(NamedTuple):
    task: str
    queue: str
    default_priority: int
    deadline: float | None
    """Seconds from when the job may start until it expires."""
    load: QueueLoad | None
    payload: str | None = None

    def cache_key(self) -> Hashable:
        """Returns a key that is equal for jobs that the same answer fits.

        The depth and the deadline are rounded to their magnitude: exact ones would never repeat.
        """
        load = self.load
        state = load and (
            _magnitude(load.depth),
            load.busy >= load.slots,
            load.slots == 0,
            load.is_paused,
        )
        deadline = None if self.deadline is None else int(max(self.deadline, 0)).bit_length()
        return self._replace(deadline=deadline, load=None), state

    def describe(self) -> str:
        """Returns the facts as the lines of the model's prompt."""
        facts: dict[str, object] = {
            "task": _excerpt(self.task, _LONGEST_TASK),
            "default priority": self.default_priority,
            "deadline": "none" if self.deadline is None else f"in {self.deadline:.0f} s",
        }
        if (load := self.load) is None:
            facts["queue"] = "unknown"
        else:
            facts["queue depth"] = f"{load.depth}, paused" if load.is_paused else load.depth
            facts["busy slots"] = f"{load.busy} of {load.slots}"
            facts["completed per minute"] = load.done_per_minute
        if self.payload is not None:
            facts["payload"] = self.payload
        return "\n".join(f"{name}: {value}" for name, value in facts.items())


def starts_in(job: Job) -> float:
    return max(_from_now(job.run_at) if job.run_at else job.delay or 0, 0)


def deadline_of(job: Job) -> float | None:
    return _from_now(job.expires_at) - starts_in(job) if job.expires_at else None


def payload_of(job: Job) -> str:
    parts = [part for part in (job.description, job.args, job.kwargs) if part]
    return _excerpt(mask(parts), _LONGEST_PAYLOAD)


def _from_now(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp() - time.time()


def _magnitude(depth: int) -> int:
    return len(str(depth))


def _excerpt(value: object, most_bytes: int) -> str:
    """Returns the start of a value as JSON, whose escapes keep it on one line of the prompt."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text[:most_bytes].encode()[:most_bytes].decode(errors="ignore")
