"""`broker-sched queues`."""

from typing import Any

import click

from broker_sched.cli import options


@click.group()
def queues() -> None:
    """List, pause and resume queues."""


@queues.command("list")
@options.as_json
def list_(as_json: bool) -> None:
    """List queues, with their unfinished jobs."""
    found = options.connect().request("queues.list")["queues"]
    _show(found, found, as_json)


@queues.command()
@click.argument("name")
@options.as_json
def pause(name: str, as_json: bool) -> None:
    """Stop all workers from starting a queue's jobs. Running ones go on."""
    queue = options.connect().request("queues.pause", {"name": name})
    _show([queue], queue, as_json)


@queues.command()
@click.argument("name")
@options.as_json
def resume(name: str, as_json: bool) -> None:
    """Let workers start a queue's jobs again."""
    queue = options.connect().request("queues.resume", {"name": name})
    _show([queue], queue, as_json)


def _show(found: list[dict[str, Any]], answer: object, as_json: bool) -> None:
    from broker_sched.cli import output

    if as_json:
        return output.print_json(answer)
    rows = [
        (
            *(q["name"], "paused" if q["paused"] else "open", q["depth"], q["workers"]),
            *(f"{q['busy']}/{q['slots']}", output.counts_text(q["counts"]) or None),
        )
        for q in found
    ]
    header = ("queue", "state", "in broker", "workers", "busy", "jobs")
    return output.table(header, rows, [_warning(queue) for queue in found])


def _warning(queue: dict[str, Any]) -> str | None:
    if queue["depth"] is None:
        return "the broker has no such queue; is the name misspelt?"
    if not queue["depth"] and not queue["workers"] and queue["counts"].get("queued"):
        return "it is empty, yet jobs show as queued; if it was purged, see `jobs resend`"
    return "no worker consumes it" if queue["depth"] and not queue["workers"] else None
