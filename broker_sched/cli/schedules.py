"""`broker-sched schedules`."""

import time
from datetime import datetime
from typing import IO, Any

import click

from broker_sched.cli import options

_name = click.argument("name")
_timing = options.together(
    click.option("--cron", help="Five fields, six with seconds first, or a macro like @daily."),
    click.option("--every", type=options.SECONDS, help="A fixed rate, like 30s or 2h."),
    click.option("--after-each", type=options.SECONDS, help="A pause after the last one ended."),
    click.option("--tz", "--timezone", "timezone", help="An IANA zone; UTC by default."),
    click.option("--misfire", help="For missed ticks: skip, once (the default) or catch_up."),
    click.option("--max-catch-up", type=int),
    click.option("--overlap", help="allow (the default), skip, queue or replace."),
)


@click.group()
def schedules() -> None:
    """Create, change and inspect recurring jobs and workflows."""


@schedules.command()
@click.argument("expression")
@click.option("--tz", "--timezone", "timezone", default="UTC", help="An IANA zone.")
@click.option("--after", callback=options.moment, help="A time with an offset; now by default.")
@click.option("-n", "--count", type=click.IntRange(1, 10_000), default=5)
@options.as_json
def preview(
    expression: str, timezone: str, after: datetime | None, count: int, as_json: bool
) -> None:
    """Print the next times of a cron EXPRESSION. It needs no broker."""
    import json
    import zoneinfo

    from broker_sched.model import cron

    moment, times = int(after.timestamp() if after else time.time()), []
    try:
        zone = cron.read_zone(timezone)
        for _ in range(count):
            moment = cron.next_fire(expression, zone, moment)
            times.append(datetime.fromtimestamp(moment, zoneinfo.ZoneInfo(zone)))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if as_json:
        click.echo(json.dumps([each.isoformat() for each in times], indent=2))
    else:
        click.echo("\n".join(f"{each:%a} {each.isoformat(' ')}" for each in times))


@schedules.command("list")
@options.paging
def list_(limit: int, as_json: bool) -> None:
    """List schedules."""
    from broker_sched.cli import output

    output.listing(options.connect(), "schedules.list", {}, limit, as_json, _table, "schedules")


@schedules.command()
@click.argument("name", required=False)
@click.argument("task", required=False)
@click.argument("args", nargs=-1)
@click.option("-f", "--file", type=click.File("rb"), help="The whole schedule, as JSON or YAML.")
@click.option("--workflow", type=click.File("rb"), help="Start this workflow instead of a TASK.")
@options.kwargs
@click.option("-q", "--queue")
@click.option("-p", "--priority")
@_timing
@options.as_json
def create(
    task: str | None,
    args: tuple[str, ...],
    pairs: tuple[str, ...],
    file: IO[bytes] | None,
    workflow: IO[bytes] | None,
    queue: str | None,
    priority: str | None,
    as_json: bool,
    **fields: Any,
) -> None:
    """Create a schedule, or replace the one of that name.

    \b
      broker-sched schedules create weekly report.build --cron '0 9 * * MON' --tz Europe/Berlin
    """
    import msgspec

    from broker_sched.cli import files
    from broker_sched.model import codec, schedule
    from broker_sched.model.workflow import LARGEST_WORKFLOW, read_workflow

    reader = codec.Reader(schedule.Schedule, "schedule")
    if file is not None:
        fields = msgspec.to_builtins(
            reader.read(files.as_json(file), LARGEST_WORKFLOW)
        ) | options.given(fields)
    if workflow is not None:
        fields["workflow"] = read_workflow(files.as_json(workflow))
    if task is not None:
        job = {
            "task": task,
            "args": [options.value(a) for a in args],
            "queue": queue,
            "priority": priority,
        }
        fields["job"] = options.given(job) | {"kwargs": dict(map(options.pair, pairs))}
    checked = schedule.check(reader.read(codec.encode(options.given(fields)), LARGEST_WORKFLOW))
    _act("put", as_json, **msgspec.to_builtins(checked))


@schedules.command()
@_name
@_timing
@options.as_json
def edit(name: str, as_json: bool, **changes: Any) -> None:
    """Change a schedule's timing or policies. A sync restores one that is declared in code."""
    if app := _act("edit", as_json, name=name, changes=options.given(changes))["app"]:
        click.echo(f"App {app!r} declares this schedule: its next sync undoes the edit.", err=True)


def _simple(op: str, command: str, summary: str) -> None:
    @schedules.command(command, help=summary)
    @_name
    @options.as_json
    def act(name: str, as_json: bool) -> None:
        _act(op, as_json, name=name)


_simple("get", "show", "Show a schedule.")
_simple("pause", "pause", "Stop a schedule from firing.")
_simple("resume", "resume", "Let it fire again, from now on.")
_simple("trigger", "trigger", "Fire it once, now, and print the id.")
_simple(
    "remove",
    "remove",
    "Remove a schedule. What it has started goes on; ticks in line are cancelled.",
)


@schedules.command()
@_name
@click.option("--since", required=True, callback=options.moment, help="2d, or a time.")
@click.option("--until", default="0s", callback=options.moment, show_default="now")
@options.as_json
def backfill(as_json: bool, **params: Any) -> None:
    """Fire the ticks of a past range that have no job yet, and print their ids."""
    _act("backfill", as_json, **params)


@schedules.command()
@click.argument("app")
@options.as_json
def sync(app: str, as_json: bool) -> None:
    """Make the stored schedules of APP those that its code declares."""
    import msgspec

    from broker_sched.cli import output
    from broker_sched.tasks import loading

    loaded: Any = loading.load(loading.parse(app))
    with loaded._client() as client:
        done = client.request("schedules.sync", msgspec.to_builtins(loading.declared(loaded)))
    summary = f"Schedules: {done['changed']} changed, {done['removed']} removed."
    output.print_json(done) if as_json else click.echo(summary)


def _act(op: str, as_json: bool, /, **params: Any) -> Any:
    from broker_sched.cli import output

    timeout = options.BULK_TIMEOUT if op == "backfill" else None
    answer = options.connect().request(f"schedules.{op}", params, timeout=timeout)
    if as_json:
        output.print_json(answer)
    elif "ids" in answer:
        click.echo("\n".join(answer["ids"]) or "No tick was missing.")
    elif "count" in answer:
        output.say(f"Removed schedule {params['name']}.")
    else:
        spec = answer["schedule"]
        output.fields(
            {"name": answer["name"], "app": answer["app"], "when": _when(spec)}
            | {name: output.data(spec[name]) for name in ("job", "workflow") if name in spec}
            | {name: spec[name] for name in ("misfire", "overlap")}
            | {"next": "paused" if answer["paused"] else output.exact_time(answer["next_at"])}
            | {"last": answer["last_id"]}
        )
    return answer


def _table(found: list[dict[str, Any]]) -> None:
    from broker_sched.cli import output

    rows = [
        (
            *(s["name"], _when(s["schedule"])),
            "paused" if s["paused"] else output.short_time(s["next_at"]),
            s["schedule"].get("job", {}).get("task") or s["schedule"]["workflow"]["name"],
        )
        for s in found
    ]
    output.table(("name", "when", "next, local time", "starts"), rows)


def _when(spec: dict[str, Any]) -> str:
    if "cron" in spec:
        return f"{spec['cron']} {spec['timezone']}"
    return (
        f"every {spec['every']:g} s" if "every" in spec else f"{spec['after_each']:g} s after each"
    )
