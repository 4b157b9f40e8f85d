"""The operations that a server answers, with their parameters and results."""

from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from broker_sched.model.job import Name
from broker_sched.model.states import State
from broker_sched.model.status import JobStatus, JobSummary

MOST_IDS = 1000

Seconds = Annotated[float, Meta(ge=0, le=60)]
Moment = Annotated[datetime, Meta(tz=True)]
Ids = Annotated[list[Name], Meta(min_length=1, max_length=MOST_IDS)]
PageSize = Annotated[int, Meta(ge=1, le=1000)]
Cursor = Annotated[str, Meta(pattern=r"^[0-9]{1,18}$")]


class Request(msgspec.Struct, forbid_unknown_fields=True):
    op: str
    params: dict[str, Any] = {}
    v: Annotated[int, Meta(ge=1, le=1)] = 1


class Refusal(msgspec.Struct):
    code: str
    message: str


class Response(msgspec.Struct, omit_defaults=True):
    result: msgspec.Raw = msgspec.Raw()
    error: Refusal | None = None


class GetJob(msgspec.Struct, forbid_unknown_fields=True):
    id: Name
    wait: Seconds = 0
    """How long to hold the answer back while the job is not final."""


class WaitForJobs(msgspec.Struct, forbid_unknown_fields=True):
    ids: Ids
    wait: Seconds = 10


class Finished(msgspec.Struct):
    jobs: list[JobStatus]
    missing: list[str]


class Filter(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Every given field must match. The times bound `submitted_at`."""

    ids: Ids | None = None
    task: str | None = None
    queue: str | None = None
    reason: str | None = None
    error_type: str | None = None
    since: Moment | None = None
    until: Moment | None = None


class ListDead(Filter):
    limit: PageSize = 50
    cursor: Cursor | None = None


class ListJobs(ListDead):
    state: State | None = None


class Page(msgspec.Struct):
    jobs: list[JobSummary]
    cursor: str | None


class ChangeDead(Filter):
    all: bool = False
    """Must be true when no filter is given, so that an empty request changes nothing."""
    dry_run: bool = False

    def __post_init__(self) -> None:
        if not self.all and all(getattr(self, f) is None for f in Filter.__struct_fields__):
            raise ValueError("give ids or a filter, or set all to true")


class Changed(msgspec.Struct):
    count: int


class Operation(msgspec.Struct, frozen=True):
    params: type
    result: type
    reads_only: bool


OPERATIONS = {
    "jobs.get": Operation(GetJob, JobStatus, reads_only=True),
    "jobs.wait": Operation(WaitForJobs, Finished, reads_only=True),
    "jobs.list": Operation(ListJobs, Page, reads_only=True),
    "dead.list": Operation(ListDead, Page, reads_only=True),
    "dead.replay": Operation(ChangeDead, Changed, reads_only=False),
    "dead.purge": Operation(ChangeDead, Changed, reads_only=False),
}
