"""The rest of a piece of work, which a later transaction can take up.

No transaction may grow with a user's input. So whatever follows from a decision is a continuation,
which does one slice of the work and names what is left. A unit of work runs continuations until its
budget is spent, and stores the others for the server to go on with, also after a crash.
"""

from enum import StrEnum
from typing import Any, Self

import msgspec

SUBJECT_TYPES = RUN, LIMIT, SCHEDULE, JOB, QUEUE = "run", "limit", "schedule", "job", "queue"


class Kind(StrEnum):
    """What a continuation does. The values are stored, so none may change."""

    STORE_STEPS = "store steps"
    REOPEN_STEPS = "reopen steps"
    COUNT_PARENTS = "count parents"
    FIND_READY_STEPS = "find ready steps"
    START_STEPS = "start steps"
    COUNT_ENDED_JOBS = "count ended jobs"
    TELL_CHILDREN = "tell children"
    MAKE_ITEMS = "make items"
    START_HELD_ITEMS = "start held items"
    CANCEL_ITEMS = "cancel items"
    CANCEL_RUN = "cancel run"
    REMOVE_RUN = "remove run"
    GRANT_PERMITS = "grant permits"
    APPLY_LIMIT = "apply limit"
    GIVE_TURNS = "give turns"
    FIRE_MISSED_TICKS = "fire missed ticks"
    END_TICK = "end tick"
    CANCEL_TICKS = "cancel ticks"
    ANSWER_DUPLICATES = "answer duplicates"
    END_WAITS = "end waits"
    START_CHILDREN = "start children"
    CANCEL_CHILDREN = "cancel children"
    FORGET_ENTRIES = "forget entries"


class Continuation(msgspec.Struct, frozen=True, kw_only=True):
    """Its fields are the columns of the table `continuations`."""

    seq: int | None = None
    """Its place among the stored continuations of its subject. None until it is stored."""
    subject: str
    """What it works on, such as `run 17`. Only one transaction at a time works on a subject."""
    kind: Kind
    generation: int = 0
    """Of its run. Once the run is resumed, the continuations of earlier generations are void."""
    step: str | None = None
    cursor: int = 0
    data: bytes = b""

    @property
    def name(self) -> str:
        """The id or name of its subject."""
        return self.subject.partition(" ")[2]

    def then(self, **changes: Any) -> Self:
        """What is left after a slice. It keeps its place in the order."""
        return msgspec.structs.replace(self, **changes)


def subject(subject_type: str, name: str) -> str:
    return f"{subject_type} {name}"


def of_run(kind: Kind, run: Any, **fields: Any) -> Continuation:
    """A continuation for the present generation of a run, which is given as its row."""
    return Continuation(
        subject=subject(RUN, run.id), kind=kind, generation=run.generation, **fields
    )


def of_job(kind: Kind, job_id: str, **fields: Any) -> Continuation:
    return Continuation(subject=subject(JOB, job_id), kind=kind, **fields)
