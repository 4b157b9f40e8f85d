"""Turns `beat_schedule` into schedules.

Each tick is a small job that sends the entry's task just as `celery beat` does. So its routes,
options and lazy arguments apply, and the task may even belong to another program.
"""

import copy
import itertools
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import tzlocal
from celery import Celery, beat, schedules
from celery.utils.time import LocalTimezone

from broker_sched import App, Priority, Retry, Skip, current_job
from broker_sched_celery.names import our_name

_SHORTEST_PERIOD = 0.1
_PLAIN_SCHEDULERS = ("celery.beat:PersistentScheduler", "celery.beat:Scheduler")
_DAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")


def has_own_scheduler(celery: Celery) -> bool:
    """Whether the app names a scheduler that keeps its entries elsewhere, as in a database."""
    given = celery.conf.beat_scheduler
    if isinstance(given, str):
        return ":".join(given.replace(":", ".").rsplit(".", 1)) not in _PLAIN_SCHEDULERS
    return given not in (beat.PersistentScheduler, beat.Scheduler)


def entries(celery: Celery) -> dict[str, Any]:
    """The app's entries by name, with the one by which Celery cleans up old results."""
    scheduler = beat.Scheduler(celery, lazy=True)
    scheduler.merge_inplace(celery.conf.beat_schedule)
    if celery.conf.result_backend:
        scheduler.install_default_entries(scheduler.schedule)
    return dict(scheduler.schedule)


def timing(schedule: Any) -> dict[str, Any] | None:
    """The arguments of `App.schedule` that give the same times. None if there are none."""
    if type(schedule) is schedules.schedule and schedule.seconds >= _SHORTEST_PERIOD:
        return {"every": schedule.seconds}
    if type(schedule) is not schedules.crontab or (zone_name := _zone_name(schedule.tz)) is None:
        return None
    day_of_month = _field(schedule.day_of_month, 31)
    days = [_DAYS[day] for day in sorted(schedule.day_of_week)]
    day_of_week = "*" if len(days) == len(_DAYS) else ",".join(days)
    minute, hour = _field(schedule.minute, 60), _field(schedule.hour, 24)
    cron = f"{minute} {hour} {day_of_month} {_field(schedule.month_of_year, 12)} {day_of_week}"
    zone = {"timezone": zone_name}
    if "*" in (day_of_month, day_of_week):
        return {"cron": cron, **zone}
    # Celery wants both day fields to match, as Spring does. In Unix cron, one is enough.
    return {"cron": f"0 {cron}", "dialect": "spring", **zone}


def tick_name(celery: Celery) -> str:
    """The name of the ticks' task, and of their queue."""
    return our_name(f"{celery.main or 'celery'}.beat")


def add_tick_task(
    app: App, celery: Celery, known: dict[str, Any], is_test: Callable[[], bool] = lambda: False
) -> Any:
    name = tick_name(celery)

    # The retries outlast a broker's restart, and a deploy in which the server is the first to know.
    @app.task(name=name, queue=name, priority=Priority.CRITICAL, retry=Retry(max_retries=8))
    def send_entry(entry: str) -> str:
        if is_test():
            raise Skip("a test sends nothing to Celery's real queues")
        if entry not in known:
            raise LookupError(f"this worker's beat_schedule has no entry {entry!r}")
        due = _as_of(known[entry], current_job().tick or datetime.now(UTC))
        return str(beat.Scheduler(celery, lazy=True).apply_async(due, advance=False).id)

    return send_entry


def add_schedules(app: App, celery: Celery, is_test: Callable[[], bool]) -> bool:
    """Returns whether there are any."""
    known = entries(celery)
    timings = {name: its for name, entry in known.items() if (its := timing(entry.schedule))}
    if timings:
        send_entry = add_tick_task(app, celery, known, is_test)
        for name, its_timing in timings.items():
            app.schedule(our_name(name), send_entry.prepare(name), **its_timing)
    return bool(timings)


def _as_of(entry: Any, tick: datetime) -> Any:
    """Counts `expires` from the tick, or ticks that piled up with no worker would all run."""
    entry = copy.copy(entry)
    entry.options = copy.copy(entry.options)
    if isinstance(seconds := entry.options.get("expires"), int | float):
        entry.options["expires"] = tick + timedelta(seconds=seconds)
        if entry.options["expires"] < datetime.now(UTC):
            raise Skip("it has expired")
    return entry


def _field(values: set[int], size: int) -> str:
    if len(values) == size:
        return "*"
    runs = itertools.groupby(enumerate(sorted(values)), lambda pair: pair[1] - pair[0])
    ranges = ([value for _, value in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ranges)


def _zone_name(zone: Any) -> str | None:
    """None for a zone that does not tell its name, such as one of dateutil's."""
    if isinstance(zone, LocalTimezone):
        return tzlocal.get_localzone_name()
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):  # zoneinfo, or pytz.
        return str(name)
    return "UTC" if zone.utcoffset(None) == timedelta(0) else None
