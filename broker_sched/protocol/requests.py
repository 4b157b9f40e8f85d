"""The operations that a server answers, with their parameters and results."""

from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from broker_sched.model.job import Job, Name
from broker_sched.model.journal import Claim, Entry, Grant, Position
from broker_sched.model.labels import check_filter
from broker_sched.model.limits import MOST_PERMITS
from broker_sched.model.schedule import Schedule, ScheduleStatus
from broker_sched.model.states import State
from broker_sched.model.status import (
    AttemptLog,
    JobStatus,
    JobSummary,
    RunStatus,
    RunSummary,
    Timeline,
)
from broker_sched.model.times import LONGEST_WAIT
from broker_sched.model.workflow import WorkflowData
from broker_sched.protocol.fleet import (
    Backlog,
    LimitStatus,
    QueueStatus,
    ServerStatus,
    Stats,
    TaskRoute,
    TaskStats,
    TaskSummary,
    WorkerStatus,
)

MOST_IDS = 1000
MOST_CLAIMS = 100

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


class SubmitJob(Job):
    task_defaults: bool = False
    """Whether a queue or priority that is not given is the task's own, as its workers report it."""


class SubmitJobs(msgspec.Struct, forbid_unknown_fields=True):
    jobs: Annotated[list[SubmitJob], Meta(min_length=1, max_length=10_000)]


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
    meta: Annotated[dict[str, str | int], Meta(min_length=1, max_length=20)] | None = None
    """Top-level entries that the job's `meta` must have. 17 and "17" are the same."""
    worker: str | None = None
    """Of the latest attempt."""
    step: str | None = None
    fair_key: str | None = None

    def __post_init__(self) -> None:
        check_filter(self.meta or {})


class ListDead(Filter):
    limit: PageSize = 50
    cursor: Cursor | None = None


class ListJobs(ListDead):
    state: State | None = None


class Page(msgspec.Struct):
    jobs: list[JobSummary]
    cursor: str | None
    """Set while there may be more. With a rare filter, a page may be short or empty before that."""


class ChangeMany(Filter):
    all: bool = False
    """Must be true when no filter is given, so that an empty request changes nothing."""
    dry_run: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        given = (getattr(self, name, None) for name in (*Filter.__struct_fields__, "state"))
        if not self.all and all(value is None for value in given):
            raise ValueError("give ids or a filter, or set all to true")


class ChangeDead(ChangeMany):
    select: bool = False
    """Whether a dry run answers with its `selection`, unless it counts over a million jobs."""
    selection: str | None = None
    """From a dry run. Only the jobs that it counted are changed, if they still match."""
    outcomes: bool = False
    """Whether the answer has `outcomes`, even with no selection."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.selection is not None and (self.dry_run or not self.selection):
            raise ValueError("a selection is what a dry run has answered, and is for the real run")
        if self.select and not self.dry_run:
            raise ValueError("select needs dry_run")


class ChangeJobs(ChangeDead):
    state: State | None = None


class ResendJobs(ChangeMany):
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


class Changed(msgspec.Struct, omit_defaults=True):
    count: int
    selection: str | None = None
    """With `select`: the jobs that were counted, in a form that only a server reads."""
    ids: list[str] | None = None
    """With `select`: the newest 50 of them."""
    outcomes: dict[str, int] | None = None
    """With `outcomes` or a `selection`: the count by what became of the jobs.

    That is a cancel's outcome, `purged`, `retried`, or `expired` for a retry past `expires_at`.
    """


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
    ids: Ids | None = None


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


class Limits(msgspec.Struct):
    limits: list[LimitStatus]


class SetLimit(PickByName):
    """A value that is not given stays as it is."""

    concurrency: Annotated[int, Meta(ge=1, le=MOST_PERMITS)] | None = None
    rate: Annotated[str, Meta(max_length=100)] | None = None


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


class SignalJob(PickJob, kw_only=True):
    name: Name
    payload: Any = None
    signal_id: Name | None = None
    """A second signal with this id to the same job does nothing."""


class Signalled(msgspec.Struct):
    id: str
    is_repeat: bool
    """Whether the job has had this `signal_id` before."""


class GetSteps(msgspec.Struct, forbid_unknown_fields=True):
    id: Name
    limit: PageSize = 100
    cursor: Cursor | None = None


class GetLogs(msgspec.Struct, forbid_unknown_fields=True):
    id: Name


class Logs(msgspec.Struct):
    logs: list[AttemptLog]
    """Oldest first."""


class Backlogs(msgspec.Struct):
    backlogs: list[Backlog]
    """The 200 largest, from the largest down."""


class Tasks(msgspec.Struct):
    tasks: list[TaskSummary]


class GetTaskStats(PickByName):
    window: Annotated[int, Meta(ge=60, le=7 * 86_400)] = 3600


class ListAudit(msgspec.Struct, forbid_unknown_fields=True):
    repairs: bool = False
    """Whether to list the rescuer's repairs instead of operators' changes."""
    limit: PageSize = 50
    cursor: Cursor | None = None


class AuditEntry(msgspec.Struct):
    id: str
    at: datetime
    source: str
    change: str


class AuditPage(msgspec.Struct):
    entries: list[AuditEntry]
    cursor: str | None


class ClaimJournals(msgspec.Struct, forbid_unknown_fields=True):
    claims: Annotated[list[Claim], Meta(max_length=MOST_CLAIMS)]
    catches_up: bool = False
    """Whether the server first records all that is on its way, so that no answer is `unsure`."""


class Grants(msgspec.Struct):
    grants: list[Grant]


class ReadJournal(msgspec.Struct, forbid_unknown_fields=True):
    id: Name
    position: Position


class Entries(msgspec.Struct):
    entries: list[Entry]


class Operation(msgspec.Struct, frozen=True):
    params: type
    result: type
    reads_only: bool = False
    is_for_workers: bool = False
    """Whether only our workers ask for it. It then has no route, and is safe to repeat."""


OPERATIONS = {
    "jobs.submit": Operation(SubmitJob, Submitted),
    "jobs.submit_many": Operation(SubmitJobs, AllSubmitted),
    "jobs.broadcast": Operation(Job, RunSummary),
    "jobs.get": Operation(GetJob, JobStatus, reads_only=True),
    "jobs.wait": Operation(WaitForJobs, Finished, reads_only=True),
    "jobs.list": Operation(ListJobs, Page, reads_only=True),
    "jobs.cancel": Operation(PickJob, Cancelled),
    "jobs.cancel_many": Operation(ChangeJobs, Changed),
    "jobs.retry": Operation(PickJob, JobStatus),
    "jobs.retry_many": Operation(ChangeJobs, Changed),
    "jobs.resend": Operation(ResendJobs, Changed),
    "jobs.move": Operation(MoveJob, JobStatus),
    "jobs.signal": Operation(SignalJob, Signalled),
    "jobs.steps": Operation(GetSteps, Timeline, reads_only=True),
    "jobs.logs": Operation(GetLogs, Logs, reads_only=True),
    "journals.claim": Operation(ClaimJournals, Grants, is_for_workers=True),
    "journals.read": Operation(ReadJournal, Entries, reads_only=True, is_for_workers=True),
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
    "queues.backlogs": Operation(Nothing, Backlogs, reads_only=True),
    "limits.list": Operation(Nothing, Limits, reads_only=True),
    "limits.set": Operation(SetLimit, LimitStatus),
    "limits.reset": Operation(PickByName, LimitStatus),
    "aside.list": Operation(ListAside, AsidePage, reads_only=True),
    "aside.retry": Operation(ChangeAside, Changed),
    "aside.discard": Operation(ChangeAside, Changed),
    "tasks.get": Operation(PickByName, TaskRoute, reads_only=True),
    "tasks.list": Operation(Nothing, Tasks, reads_only=True),
    "tasks.stats": Operation(GetTaskStats, TaskStats, reads_only=True),
    "audit.list": Operation(ListAudit, AuditPage, reads_only=True),
    "workers.list": Operation(Nothing, Workers, reads_only=True),
    "server.stats": Operation(GetStats, Stats, reads_only=True),
    "server.get": Operation(Nothing, ServerStatus, reads_only=True),
}
