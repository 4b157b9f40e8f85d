"""A schedule: a recurring job or workflow, and the times of its ticks."""

import collections
import contextlib
import re
import zoneinfo
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from broker_sched.model import broadcast, cron_dialects, workflow
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import KEY_OPTIONS, Job, check_fields
from broker_sched.model.times import LONGEST_WAIT, iso_time
from broker_sched.model.workflow import WorkflowData
from broker_sched.model.zones import read_zone

SKIP, ONCE, CATCH_UP = "skip", "once", "catch_up"
ALLOW, QUEUE, REPLACE = "allow", "queue", "replace"
MOST_TICKS = 10_000
TICK_PARAM = "tick"

Period = Annotated[float, Meta(ge=0.1, le=LONGEST_WAIT)]

_NAME = re.compile(r"[\w][\w.:-]{0,69}")

TIMINGS = ("cron", "every", "after_each")
"""A schedule has exactly one of these fields."""


class Schedule(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    cron: str | None = None
    every: Period | None = None
    after_each: Period | None = None
    timezone: str = "UTC"
    job: Job | None = None
    workflow: WorkflowData | None = None
    misfire: str = ONCE
    max_catch_up: Annotated[int, Meta(ge=1, le=MOST_TICKS)] = 100
    overlap: str = ALLOW
    v: Annotated[int, Meta(ge=1, le=1)] = 1
    dialect: str | None = None
    """Whose form `cron` has: spring, quartz or aws."""
    broadcast: bool = False
    """Whether each tick runs `job` once on every worker."""

    @property
    def run_name(self) -> str | None:
        """The name of the run that each tick makes. None if a tick makes a job."""
        if self.workflow is not None:
            return self.workflow.name
        return self.job.task if self.job and self.broadcast else None


class ScheduleStatus(msgspec.Struct):
    name: str
    app: str | None
    """The app that declares it; null if it was made at run time."""
    paused: bool
    next_at: datetime | None
    last_tick: datetime | None
    last_id: str | None
    schedule: dict[str, Any]
    warning: str | None = None
    """Set if its cron expression may have been meant in another way."""


def check(schedule: Schedule) -> Schedule:
    """Checks a schedule, and brings its fields into their one spelling. Raises `InvalidJob`."""
    try:
        if not _NAME.fullmatch(schedule.name):
            raise ValueError("its name is 1 to 70 letters, digits or any of '_.:-'")
        if [schedule.cron, schedule.every, schedule.after_each].count(None) != 2:
            raise ValueError("give one of cron, every and after_each")
        schedule.timezone = read_zone(schedule.timezone)
        if schedule.cron is not None:
            check_cron(schedule)
        elif schedule.timezone != "UTC":
            raise ValueError("a timezone has no effect on every or after_each: use cron")
        elif schedule.dialect is not None:
            raise ValueError("a dialect has no effect on every or after_each: use cron")
        schedule.misfire = _choice("misfire", schedule.misfire, SKIP, ONCE, CATCH_UP)
        schedule.overlap = _choice("overlap", schedule.overlap, ALLOW, SKIP, QUEUE, REPLACE)
        _check_work(schedule)
    except ValueError as error:
        raise InvalidJob(f"schedule {schedule.name[:100]!r}: {error}") from None
    return schedule


def check_cron(schedule: Schedule) -> None:
    """Checks the expression and its dialect, and moves a `CRON_TZ=` into `timezone`."""
    zone, expression = cron_dialects.split_zone(str(schedule.cron))
    if zone is not None:
        if schedule.timezone not in ("UTC", zone := read_zone(zone)):
            raise ValueError(f"its timezone is {schedule.timezone}, but its CRON_TZ is {zone}")
        schedule.timezone, schedule.cron = zone, expression
    if schedule.dialect is not None:
        schedule.dialect = _choice("dialect", schedule.dialect, *cron_dialects.DIALECTS)
    cron_of(schedule)


def cron_of(schedule: Schedule) -> cron_dialects.Cron:
    from broker_sched.model import cron  # Only those who have schedules pay for croniter.

    return cron.read_cron(str(schedule.cron), schedule.dialect)


def warning_of(schedule: Schedule) -> str | None:
    """Says how else the schedule's cron expression may have been meant."""
    with contextlib.suppress(ValueError):  # A damaged one must still be listed.
        if schedule.cron is not None and (warning := cron_of(schedule).warning):
            return f"{schedule.cron!r} has two readings: {warning}"
    return None


def tick_id(name: str, tick: float) -> str:
    return f"{name}@{iso_time(tick)}"


def next_tick(schedule: Schedule, after: float) -> float:
    """The first tick after a time. `every` counts from 1970, so that all servers agree."""
    if schedule.every is not None:
        step = round(schedule.every * 1000)
        return (int(after * 1000 + 0.01) // step + 1) * step / 1000
    from broker_sched.model import cron

    return cron.next_fire(str(schedule.cron), schedule.timezone, int(after), schedule.dialect)


def ticks(schedule: Schedule, start: float, end: float) -> Iterator[float]:
    """The ticks from `start` on and before `end`. Ticks are whole milliseconds."""
    tick = start - 0.0005
    while (tick := next_tick(schedule, tick)) < end - 0.0004:
        yield tick


def upcoming(status: ScheduleStatus, count: int) -> list[datetime]:
    """A schedule's next ticks, as far as they are known, in its own time zone."""
    if status.next_at is None:
        return []
    timing: dict[str, Any] = {
        name: status.schedule.get(name) for name in ("cron", "every", "dialect")
    }
    schedule = Schedule(status.name, timezone=status.schedule["timezone"], **timing)
    times = [status.next_at.timestamp()]
    with contextlib.suppress(ValueError):  # A damaged one must still be shown.
        while len(times) < count and "after_each" not in status.schedule:
            times.append(next_tick(schedule, times[-1]))
    return [datetime.fromtimestamp(at, zoneinfo.ZoneInfo(schedule.timezone)) for at in times]


def catch_up(
    schedule: Schedule, next_at: float, missed_before: float, now: float
) -> tuple[list[float], list[float], float | None]:
    """The missed ticks that are still to fire, the ticks that are due, and the next tick."""
    if schedule.after_each is not None:
        return [], [round(next_at, 3)], None
    missed, due = [], []
    if next_at < missed_before:
        missed = _missed_ticks_to_fire(schedule, next_at, missed_before)
        next_at = next_tick(schedule, missed_before - 0.0005)
    while next_at <= now:
        due.append(next_at)
        next_at = next_tick(schedule, next_at)
    return missed, due, next_at


def _missed_ticks_to_fire(schedule: Schedule, start: float, end: float) -> list[float]:
    """The latest missed ticks, as many as `misfire` wants. A long gap is not walked through."""
    wanted = {SKIP: 0, ONCE: 1, CATCH_UP: schedule.max_catch_up}[schedule.misfire]
    span = 1.0
    while wanted:
        latest = collections.deque(ticks(schedule, max(start, end - span), end), wanted)
        if len(latest) == wanted or end - span <= start:
            return list(latest)
        span *= 4
    return []


def _choice(field: str, value: str, *known: str) -> str:
    if (chosen := re.sub("[ -]", "_", value.strip().lower())) not in known:
        raise ValueError(f"{field} is one of {', '.join(known)}, not {value[:40]!r}")
    return chosen


def _check_work(schedule: Schedule) -> None:
    work = schedule.job or schedule.workflow
    if work is None or (schedule.job and schedule.workflow):
        raise ValueError("give either a job or a workflow")
    for field in ("id", "key", "run_at", "expires_at"):
        if getattr(work, field, None) is not None:
            raise ValueError(f"what it starts takes no {field}, since every tick would share it")
    if any(getattr(work, option, None) is not None for option in KEY_OPTIONS):
        raise ValueError("a tick has no key, so it takes no unique or debounce: see overlap")
    if isinstance(work, Job):
        check_fields(work)
        if schedule.broadcast:
            broadcast.check(work)
    elif schedule.broadcast:
        raise ValueError("only a job can be broadcast, not a workflow")
    else:
        workflow.check(work, (TICK_PARAM,), run_id=tick_id(schedule.name, 0.001))
