"""`broker-sched schedules`."""

import time
from datetime import datetime
from typing import IO, Any

import click

from broker_sched.cli import options

_name = click.argument("name")
_dialect = click.option("--dialect", help="Whose cron it is: spring, quartz or aws.")
_timing = options.combine(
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
@click.option(
    "--after", callback=options.time_or_age, help="A time with an offset; now by default."
)
@click.option("-n", "--count", type=click.IntRange(1, 10_000), default=5)
@options.as_json
@_dialect
def preview(
    expression: str,
    timezone: str,
    after: datetime | None,
    count: int,
    as_json: bool,
    dialect: str | None,
) -> None:
    """Print the next times of a cron EXPRESSION. It needs no broker."""
    import json
    import zoneinfo

    from broker_sched.model import schedule as rules
    from broker_sched.model.zones import read_zone

    moment = after.timestamp() if after else time.time()
    times = []
    try:
        schedule = rules.Schedule("", expression, timezone=read_zone(timezone), dialect=dialect)
        rules.check_cron(schedule)
        for _ in range(count):
            moment = rules.next_tick(schedule, moment)
            times.append(datetime.fromtimestamp(moment, zoneinfo.ZoneInfo(schedule.timezone)))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if warning := rules.warning_of(schedule):
        click.echo(f"Warning: {warning}", err=True)
    if as_json:
        click.echo(json.dumps([each.isoformat() for each in times], indent=2))
    else:
        click.echo("\n".join(f"{each:%a} {each.isoformat(' ')}" for each in times))


@schedules.command("list")
@options.paging
def list_(limit: int, as_json: bool) -> None:
    """List schedules."""
    from broker_sched.cli import output

    output.print_list(
        options.connect(),
        "schedules.list",
        {},
        limit=limit,
        as_json=as_json,
        show=_show_schedules,
        noun="schedules",
    )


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
@_dialect
@click.option("--broadcast", is_flag=True, default=None, help="Run TASK on every worker.")
@options.meta
def create(
    task: str | None,
    args: tuple[str, ...],
    pairs: tuple[str, ...],
    file: IO[bytes] | None,
    workflow: IO[bytes] | None,
    queue: str | None,
    priority: str | None,
    meta: dict[str, Any] | None,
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

    if task is None and (pairs or queue or priority or meta):
        raise click.UsageError(
            "--kwarg, --queue, --priority and --meta belong to a TASK: with --file or --workflow, "
            "write them into the file"
        )
    reader = codec.Reader(schedule.Schedule, "schedule")
    if file is not None:
        from_file = reader.read(files.as_json(file), LARGEST_WORKFLOW)
        fields = msgspec.to_builtins(from_file) | options.without_unset(fields)
    if workflow is not None:
        fields["workflow"] = read_workflow(files.as_json(workflow))
    if task is not None:
        job = {
            "task": task,
            "args": [options.parse_value(a) for a in args],
            "queue": queue,
            "priority": priority,
            "meta": meta,
        }
        fields["job"] = options.without_unset(job) | {
            "kwargs": dict(map(options.parse_pair, pairs))
        }
    encoded = codec.encode(options.without_unset(fields))
    checked = schedule.check(reader.read(encoded, LARGEST_WORKFLOW))
    _request_and_print("put", as_json, **msgspec.to_builtins(checked))


@schedules.command()
@_name
@_timing
@options.as_json
@_dialect
def edit(name: str, as_json: bool, **changes: Any) -> None:
    """Change a schedule's timing or policies. A sync restores one that is declared in code."""
    edited = _request_and_print("edit", as_json, name=name, changes=options.without_unset(changes))
    if app := edited["app"]:
        click.echo(f"App {app!r} declares this schedule: its next sync undoes the edit.", err=True)


@schedules.command()
@_name
@options.as_json
def show(name: str, as_json: bool) -> None:
    """Show a schedule."""
    _request_and_print("get", as_json, name=name)


@schedules.command()
@_name
@options.as_json
def pause(name: str, as_json: bool) -> None:
    """Stop a schedule from firing."""
    _request_and_print("pause", as_json, name=name)


@schedules.command()
@_name
@options.as_json
def resume(name: str, as_json: bool) -> None:
    """Let it fire again, from now on."""
    _request_and_print("resume", as_json, name=name)


@schedules.command()
@_name
@options.as_json
def trigger(name: str, as_json: bool) -> None:
    """Fire it once, now, and print the id."""
    _request_and_print("trigger", as_json, name=name)


@schedules.command()
@_name
@options.as_json
def remove(name: str, as_json: bool) -> None:
    """Remove a schedule. What it has started goes on; ticks that wait are cancelled."""
    _request_and_print("remove", as_json, name=name)


@schedules.command()
@_name
@click.option("--since", required=True, callback=options.time_or_age, help="2d, or a time.")
@click.option("--until", default="0s", callback=options.time_or_age, show_default="now")
@options.as_json
def backfill(as_json: bool, **params: Any) -> None:
    """Fire the ticks of a past range that have no job yet, and print their ids."""
    _request_and_print("backfill", as_json, **params)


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
    output.print_answer(done, as_json=as_json, text=summary)


def _request_and_print(op: str, as_json: bool, /, **params: Any) -> Any:
    from broker_sched.cli import output

    timeout = options.BULK_TIMEOUT if op == "backfill" else None
    answer = options.connect().request(f"schedules.{op}", params, timeout=timeout)
    if warning := answer.get("warning"):
        output.say(f"Warning: {warning}", err=True)
    if as_json:
        output.print_json(answer)
    elif op in ("trigger", "backfill"):
        click.echo("\n".join(answer["ids"]) or "No tick was missing.")
    elif op == "remove":
        output.say(f"Removed schedule {params['name']}.")
    else:
        _show_schedule(answer)
    return answer


def _show_schedule(status: dict[str, Any]) -> None:
    from broker_sched.cli import output

    spec = status["schedule"]
    output.fields(
        {
            "name": status["name"],
            "app": status["app"],
            "when": _timing_text(spec),
            "job": output.json_text(spec["job"]) if "job" in spec else None,
            "broadcast": "to every worker" if spec.get("broadcast") else None,
            "workflow": output.json_text(spec["workflow"]) if "workflow" in spec else None,
            "misfire": spec["misfire"],
            "overlap": spec["overlap"],
            "next": "paused" if status["paused"] else output.exact_time(status["next_at"]),
            "last": status["last_id"],
        }
    )


def _show_schedules(found: list[dict[str, Any]]) -> None:
    from broker_sched.cli import output

    rows = []
    for status in found:
        spec = status["schedule"]
        next_tick = "paused" if status["paused"] else output.short_time(status["next_at"])
        starts = spec["job"]["task"] if "job" in spec else spec["workflow"]["name"]
        rows.append((status["name"], _timing_text(spec), next_tick, starts))
    output.table(("name", "when", "next, local time", "starts"), rows)


def _timing_text(spec: dict[str, Any]) -> str:
    if "cron" in spec:
        return " ".join(filter(None, (spec["cron"], spec["timezone"], spec.get("dialect"))))
    if "every" in spec:
        return f"every {spec['every']:g} s"
    return f"{spec['after_each']:g} s after each"
