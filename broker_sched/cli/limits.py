"""`broker-sched limits`."""

from typing import Any

import click

from broker_sched.cli import options


@click.group()
def limits() -> None:
    """List limits, and change them while the workers run."""


@limits.command("list")
@options.as_json
def list_(as_json: bool) -> None:
    """List limits, with the jobs that hold their permits and how many wait."""
    found = options.connect().request("limits.list")["limits"]
    _print(found, as_json)


@limits.command("set")
@click.argument("name")
@click.option("--concurrency", type=int, help="How many jobs may run at once.")
@click.option("--rate", help="How many jobs may start, such as 10/s.")
@options.as_json
def set_(as_json: bool, **params: Any) -> None:
    """Change a limit until it is reset. That holds for waiting jobs too, and across deploys."""
    if params["concurrency"] is None and params["rate"] is None:
        raise click.UsageError("give --concurrency or --rate")
    _print(options.connect().request("limits.set", options.without_unset(params)), as_json)


@limits.command()
@click.argument("name")
@options.as_json
def reset(name: str, as_json: bool) -> None:
    """Give a limit the values of the code again."""
    _print(options.connect().request("limits.reset", {"name": name}), as_json)


def _print(found: Any, as_json: bool) -> None:
    from broker_sched.cli import output

    if as_json:
        output.print_json(found)
        return
    listed = found if isinstance(found, list) else [found]
    columns = ("name", "concurrency", "rate", "per", "holding", "waiting")
    rows = [tuple(limit[column] for column in columns) for limit in listed]
    output.table(columns, rows, [_note(limit) for limit in listed])


def _note(limit: dict[str, Any]) -> str | None:
    notes = []
    if limit["is_changed"]:
        declared = limit["declared"] or {}
        values = [
            f"{kind} {declared[kind]}" for kind in ("concurrency", "rate") if kind in declared
        ]
        notes.append(f"changed from {' and '.join(values)}" if values else "changed")
    if holders := limit["holders"][:3]:
        more = ", …" if limit["holding"] > len(holders) else ""
        notes.append(f"held by {', '.join(holders)}{more}")
    return "; ".join(notes) or None
