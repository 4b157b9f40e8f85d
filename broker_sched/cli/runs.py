"""`broker-sched runs`."""

import sys
from typing import IO, TYPE_CHECKING, Any

import click

from broker_sched.cli import options

if TYPE_CHECKING:
    from broker_sched.client.sync import Client

_MOST_SHOWN = 200
_wait = click.option(
    "-w", "--wait", is_flag=True, help="Show progress; exit with 1 unless it succeeds."
)
_run_id = click.argument("run_id", metavar="ID")


@click.group()
def runs() -> None:
    """Start, inspect, cancel and resume runs of workflows."""


@runs.command()
@click.argument("file", type=click.File("rb"))
@click.option("--param", "pairs", multiple=True, metavar="NAME=VALUE", help="JSON, or else text.")
@click.option("--id", help="The run's id; a new UUID by default.")
@click.option("--key", help="A second run of this workflow with this key leads to the first.")
@_wait
@options.as_json
def submit(
    file: IO[bytes], pairs: tuple[str, ...], wait: bool, as_json: bool, **fields: Any
) -> None:
    """Start the workflow in a JSON or YAML FILE, and print the run's id."""
    import msgspec

    from broker_sched.cli import files
    from broker_sched.model.workflow import read_workflow

    workflow = msgspec.to_builtins(read_workflow(files.as_json(file)))
    client = options.connect()
    run = client.submit_run(workflow, dict(map(options.parse_pair, pairs)), **fields)
    print_or_wait(client, run.id, wait=wait, as_json=as_json)


@runs.command("list")
@click.option("--name", help="Only runs of this workflow.")
@options.state
@click.option("--schedule", help="Only runs that this schedule started.")
@options.paging
def list_(limit: int, as_json: bool, **filters: Any) -> None:
    """List runs, newest first."""
    from broker_sched.cli import output, run_views

    output.print_list(
        options.connect(),
        "runs.list",
        options.without_unset(filters),
        limit=limit,
        as_json=as_json,
        show=run_views.show_runs,
        noun="runs",
    )


@runs.command()
@_run_id
@click.option("--mermaid", is_flag=True, help="Print the graph as a Mermaid flowchart.")
@options.as_json
def show(run_id: str, mermaid: bool, as_json: bool) -> None:
    """Show a run's steps, level by level."""
    from broker_sched.cli import output, run_views

    run = _status_with_all_steps(options.connect(), run_id, results=not mermaid)
    if mermaid:
        click.echo(run_views.mermaid(run))
    elif as_json:
        output.print_json(run)
    else:
        run_views.show_run(run)


@runs.command()
@_run_id
@options.as_json
def cancel(run_id: str, as_json: bool) -> None:
    """Cancel all that a run has not finished."""
    from broker_sched.cli import output

    output.print_cancel_outcome(options.connect().request("runs.cancel", {"id": run_id}), as_json)


@runs.command()
@_run_id
@_wait
@options.as_json
def resume(run_id: str, wait: bool, as_json: bool) -> None:
    """Repeat the steps that did not succeed."""
    from broker_sched.cli import output

    client = options.connect()
    run = client.request("runs.resume", {"id": run_id}, timeout=options.BULK_TIMEOUT)
    if wait:
        _wait_for_run(client, run_id, as_json)
    else:
        output.print_answer(run, as_json=as_json, text=f"Run {run_id} is {run['state']}.")


def _status_with_all_steps(client: "Client", run_id: str, *, results: bool) -> dict[str, Any]:
    import msgspec

    from broker_sched.client.runs import whole_status

    status = client._run(lambda session: whole_status(session, run_id, results=results))
    return dict(msgspec.to_builtins(status))


def print_or_wait(client: "Client", run_id: str, *, wait: bool, as_json: bool) -> None:
    from broker_sched.cli import output

    if wait:
        _wait_for_run(client, run_id, as_json)
    else:
        output.print_answer({"id": run_id}, as_json=as_json, text=run_id)


def _wait_for_run(client: "Client", run_id: str, as_json: bool) -> None:
    """Prints a run's progress until it finishes, shows it, and exits with 0 if it succeeded."""
    from broker_sched.cli import output, run_views
    from broker_sched.model.errors import BrokerUnavailable, ServerUnavailable

    output.say(f"Waiting for run {run_id}; it goes on if you stop waiting.", err=True)
    shown = None
    run: dict[str, Any] = {"finished_at": None}
    while run["finished_at"] is None:
        try:
            run = client.request("runs.get", {"id": run_id, "wait": 0.25, "limit": _MOST_SHOWN})
            busy = [s["name"] for s in run["steps"] if s["state"] in ("running", "retrying")]
            line = output.counts_text(run["counts"]) + (f" ({', '.join(busy[:8])})" if busy else "")
        except (BrokerUnavailable, ServerUnavailable) as error:
            line = str(error)
        if line != shown:
            output.say(line, err=True)
            shown = line
    run = _status_with_all_steps(client, run_id, results=True)
    if as_json:
        output.print_json(run)
    elif len(run["steps"]) > _MOST_SHOWN:
        failed = [step for step in run["steps"] if step["state"] == "failed"]
        run_views.show_run(run | {"steps": failed[:_MOST_SHOWN]})
    else:
        run_views.show_run(run)
    sys.exit(0 if run["state"] == "succeeded" else 1)
