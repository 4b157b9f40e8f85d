"""The operations that a server answers, with their parameters and results."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from broker_sched.model.job import Job, Name
from broker_sched.model.schedule import Schedule, ScheduleStatus
from broker_sched.model.states import State
from broker_sched.model.status import JobStatus, JobSummary, RunStatus, RunSummary
from broker_sched.model.times import LONGEST_WAIT
from broker_sched.model.workflow import WorkflowData
from broker_sched.protocol.fleet import QueueStatus, ServerStatus, Stats, WorkerStatus

MOST_IDS = 1000

Seconds = Annotated[float, Meta(ge=0, le=60)]
Moment = Annotated[datetime, Meta(tz=True)]
Ids = Annotated[list[Name], Meta(min_length=1, max_length=MOST_IDS)]
PageSize = Annotated[int, Meta(ge=1, le=1000)]
Cursor = Annotated[str, Meta(pattern=r"^[0-9]{1,18}$")]


class Request(msgspec.Struct, forbid_unknown_fields=True):
    op: str
    params: msgspec.Raw = msgspec.Raw()
    v: Annotated[int, Meta(ge=1, le=1)] = 1


class Refusal(msgspec.Struct):
    code: str
    message: str


class Response(msgspec.Struct, omit_defaults=True):
    result: msgspec.Raw = msgspec.Raw()
    error: Refusal | None = None


class SubmitJobs(msgspec.Struct, forbid_unknown_fields=True):
    jobs: Annotated[list[Job], Meta(min_length=1, max_length=10_000)]


class Submitted(msgspec.Struct):
    id: str
    """If the key was taken, the id of the job that holds it, unless the tracker is behind."""
    state: State


class AllSubmitted(msgspec.Struct):
    jobs: list[Submitted]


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
    aliases: dict[str, str] = {}
    """For an id that a key made a duplicate, the id of the job that it leads to."""


class Filter(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Every given field must match. The times bound `submitted_at`.

    An empty `task` or `error_type` matches the dead letters that have none.
    """

    ids: Ids | None = None
    task: str | None = None
    queue: str | None = None
    key: str | None = None
    run_id: str | None = None
    schedule: str | None = None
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
    """Set while there may be more. With a rare filter, a page may be short or empty before that."""


class ChangeDead(Filter):
    all: bool = False
    """Must be true when no filter is given, so that an empty request changes nothing."""
    dry_run: bool = False

    def __post_init__(self) -> None:
        if not self.all and all(getattr(self, f) is None for f in Filter.__struct_fields__):
            raise ValueError("give ids or a filter, or set all to true")


class ChangeJobs(ChangeDead):
    state: State | None = None

    def __post_init__(self) -> None:
        if self.state is None:
            super().__post_init__()


class ResendJobs(ChangeDead):
    force: bool = False
    """Also from queues that are not empty. A job that the broker does have then runs twice."""


class DeadGroup(msgspec.Struct):
    task: str | None
    error_type: str | None
    reason: str | None
    count: int
    first_at: datetime
    last_at: datetime
    example_id: str
    example_message: str | None


class DeadGroups(msgspec.Struct):
    groups: list[DeadGroup]


class Changed(msgspec.Struct):
    count: int


class PickJob(msgspec.Struct, forbid_unknown_fields=True):
    id: Name | None = None
    task: Name | None = None
    key: Name | None = None

    def __post_init__(self) -> None:
        is_by_id = self.id is not None and self.task is None and self.key is None
        is_by_key = self.id is None and self.task is not None and self.key is not None
        if not (is_by_id or is_by_key):
            raise ValueError("give an id, or else a task and a key")


class MoveJob(PickJob):
    run_at: str | None = None
    delay: Annotated[float, Meta(le=LONGEST_WAIT)] | None = None


CancelOutcome = Literal["cancelled", "pending", "already_started", "already_finished"]


class Cancelled(msgspec.Struct):
    outcome: CancelOutcome
    id: str | None
    """Null if no such job has arrived. The cancel is then remembered for an hour."""


class PickRun(msgspec.Struct, forbid_unknown_fields=True):
    id: Name


class GetRun(PickRun):
    wait: Seconds = 0
    limit: Annotated[int, Meta(ge=0, le=1000)] = 1000
    cursor: Cursor | None = None
    results: bool = False


class ListRuns(msgspec.Struct, forbid_unknown_fields=True):
    name: str | None = None
    state: State | None = None
    schedule: str | None = None
    limit: PageSize = 50
    cursor: Cursor | None = None


class RunPage(msgspec.Struct):
    runs: list[RunSummary]
    cursor: str | None


class PickByName(msgspec.Struct, forbid_unknown_fields=True):
    name: Name


class ListSchedules(msgspec.Struct, forbid_unknown_fields=True):
    limit: PageSize = 50
    cursor: Name | None = None


class SchedulePage(msgspec.Struct):
    schedules: list[ScheduleStatus]
    cursor: str | None


class EditSchedule(PickByName):
    changes: dict[str, msgspec.Raw]


class Backfill(PickByName):
    since: Moment
    until: Moment


class Ticked(msgspec.Struct):
    ids: list[str]


class SyncSchedules(msgspec.Struct, forbid_unknown_fields=True):
    app: Name
    schedules: list[Schedule]


class Synced(msgspec.Struct):
    changed: int
    removed: int


class Nothing(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Queues(msgspec.Struct):
    queues: list[QueueStatus]


class Workers(msgspec.Struct):
    workers: list[WorkerStatus]


class GetStats(msgspec.Struct, forbid_unknown_fields=True):
    window: Annotated[int, Meta(ge=10, le=86_400)] = 86_400
    queue: Name | None = None


class ListAside(msgspec.Struct, forbid_unknown_fields=True):
    limit: PageSize = 50
    cursor: Cursor | None = None


class SetAside(msgspec.Struct):
    id: str
    """A kind and a name, such as `run 17`."""
    cause: str
    at: datetime


class AsidePage(msgspec.Struct):
    entries: list[SetAside]
    cursor: str | None


class ChangeAside(msgspec.Struct, forbid_unknown_fields=True):
    ids: Annotated[list[str], Meta(min_length=1, max_length=MOST_IDS)] | None = None
    all: bool = False

    def __post_init__(self) -> None:
        if self.all == (self.ids is not None):
            raise ValueError("give ids, or set all to true")


class Operation(msgspec.Struct, frozen=True):
    params: type
    result: type
    reads_only: bool = False


OPERATIONS = {
    "jobs.submit": Operation(Job, Submitted),
    "jobs.submit_many": Operation(SubmitJobs, AllSubmitted),
    "jobs.get": Operation(GetJob, JobStatus, reads_only=True),
    "jobs.wait": Operation(WaitForJobs, Finished, reads_only=True),
    "jobs.list": Operation(ListJobs, Page, reads_only=True),
    "jobs.cancel": Operation(PickJob, Cancelled),
    "jobs.cancel_many": Operation(ChangeJobs, Changed),
    "jobs.retry": Operation(PickJob, JobStatus),
    "jobs.retry_many": Operation(ChangeJobs, Changed),
    "jobs.resend": Operation(ResendJobs, Changed),
    "jobs.move": Operation(MoveJob, JobStatus),
    "dead.list": Operation(ListDead, Page, reads_only=True),
    "dead.groups": Operation(Nothing, DeadGroups, reads_only=True),
    "dead.replay": Operation(ChangeDead, Changed),
    "dead.purge": Operation(ChangeDead, Changed),
    "runs.submit": Operation(WorkflowData, RunSummary),
    "runs.get": Operation(GetRun, RunStatus, reads_only=True),
    "runs.list": Operation(ListRuns, RunPage, reads_only=True),
    "runs.cancel": Operation(PickRun, Cancelled),
    "runs.resume": Operation(PickRun, RunSummary),
    "schedules.put": Operation(Schedule, ScheduleStatus),
    "schedules.edit": Operation(EditSchedule, ScheduleStatus),
    "schedules.get": Operation(PickByName, ScheduleStatus, reads_only=True),
    "schedules.list": Operation(ListSchedules, SchedulePage, reads_only=True),
    "schedules.pause": Operation(PickByName, ScheduleStatus),
    "schedules.resume": Operation(PickByName, ScheduleStatus),
    "schedules.trigger": Operation(PickByName, Ticked),
    "schedules.backfill": Operation(Backfill, Ticked),
    "schedules.remove": Operation(PickByName, Changed),
    "schedules.sync": Operation(SyncSchedules, Synced),
    "queues.list": Operation(Nothing, Queues, reads_only=True),
    "queues.pause": Operation(PickByName, QueueStatus),
    "queues.resume": Operation(PickByName, QueueStatus),
    "aside.list": Operation(ListAside, AsidePage, reads_only=True),
    "aside.retry": Operation(ChangeAside, Changed),
    "aside.discard": Operation(ChangeAside, Changed),
    "workers.list": Operation(Nothing, Workers, reads_only=True),
    "server.stats": Operation(GetStats, Stats, reads_only=True),
    "server.get": Operation(Nothing, ServerStatus, reads_only=True),
}
