"""`broker-sched queues`."""

import click

from broker_sched.cli import options


@click.group()
def queues() -> None:
    """List, pause and resume queues."""


@queues.command("list")
@options.as_json
def list_(as_json: bool) -> None:
    """List queues, with their unfinished jobs."""
    from broker_sched.cli import output, queue_views

    found = options.connect().request("queues.list")["queues"]
    if as_json:
        output.print_json(found)
    else:
        queue_views.show_queues(found)


@queues.command()
@options.as_json
def backlogs(as_json: bool) -> None:
    """List the fair keys that have the most unfinished jobs."""
    from broker_sched.cli import output

    found = options.connect().request("queues.backlogs")["backlogs"]
    if as_json or not found:
        output.print_answer(found, as_json=as_json, text="No job with a fair key is unfinished.")
        return
    rows = [
        (
            each["fair_key"],
            each["queue"],
            output.short_time(each["oldest_at"]),
            output.counts_text(each["counts"]),
        )
        for each in found
    ]
    output.table(("fair key", "queue", "oldest", "jobs"), rows)


@queues.command()
@click.argument("name")
@options.as_json
def pause(name: str, as_json: bool) -> None:
    """Stop all workers from starting a queue's jobs. Running ones go on."""
    _request_and_print("queues.pause", name, as_json)


@queues.command()
@click.argument("name")
@options.as_json
def resume(name: str, as_json: bool) -> None:
    """Let workers start a queue's jobs again."""
    _request_and_print("queues.resume", name, as_json)


def _request_and_print(op: str, name: str, as_json: bool) -> None:
    from broker_sched.cli import output, queue_views

    queue = options.connect().request(op, {"name": name})
    if as_json:
        output.print_json(queue)
    else:
        queue_views.show_queues([queue])
