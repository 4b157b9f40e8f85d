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

    rows = [
        (q["name"], "paused" if q["paused"] else "open", output.counts(q["counts"]) or None)
        for q in found
    ]
    output.print_json(answer) if as_json else output.table(("queue", "state", "jobs"), rows)
