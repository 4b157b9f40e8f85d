"""`broker-sched submit`."""

import json
from typing import IO, TYPE_CHECKING, Any

import click

from broker_sched.cli import options

if TYPE_CHECKING:
    from broker_sched.client.handles import JobHandle


@click.command()
@click.argument("task", required=False)
@click.argument("args", nargs=-1)
@options.kwargs
@click.option(
    "-f", "--file", type=click.File("rb"), help='JSON like {"task": "a", "args": [1]}, or -.'
)
@click.option("--id", help="The job's id; a new UUID by default.")
@click.option("--key", help="A second job of this task with this key leads to the first.")
@click.option("-q", "--queue", help="`default`, unless you give this or --task-defaults.")
@click.option("-p", "--priority", help="1 to 10, low, medium (the default), high or critical.")
@options.when
@click.option("--expires-at", help="It does not start after this time.")
@click.option("--timeout", type=options.SECONDS, help="How long an attempt may run.")
@click.option("--max-retries", type=int)
@click.option("--description")
@click.option("-w", "--wait", is_flag=True, help="Print the result; exit with 1 if there is none.")
@options.as_json
@click.option(
    "--task-defaults",
    is_flag=True,
    default=None,
    help="Ask a server for the task's own queue and priority.",
)
@click.option("--unique", help="How long the key holds: retained, unfinished or unstarted.")
@click.option("--debounce", type=options.SECONDS, help="Run once the key was quiet for this long.")
@click.option(
    "--debounce-max", type=options.SECONDS, help="The longest wait, from the first submit."
)
@click.option("--fair-key", help="Jobs of one queue and priority take turns by this value.")
@click.option("--broadcast", is_flag=True, help="Run it on every worker, and print the run's id.")
@options.meta
def submit(
    task: str | None,
    args: tuple[str, ...],
    pairs: tuple[str, ...],
    file: IO[bytes] | None,
    wait: bool,
    as_json: bool,
    broadcast: bool,
    **fields: Any,
) -> None:
    """Submit a job, and print its id.

    \b
    An argument is JSON if it parses as JSON, and text otherwise:
      broker-sched submit mail.send a@example.org -k subject=Hi -k 'cc=["b@example.org"]'
    Write '"123"' for the text 123, and -- before a negative number.
    """
    from broker_sched.cli import output, runs
    from broker_sched.model.job import read_job

    if (task is None) == (file is None):
        raise click.UsageError("give either a TASK or --file")
    client = options.connect()
    fields |= {
        "args": [options.parse_value(arg) for arg in args],
        "kwargs": dict(map(options.parse_pair, pairs)) or None,
    }
    size = client._settings.max_job_size
    job = read_job(file.read(size + 1), size) if file else str(task)
    if broadcast:
        checked = client._builder.check(job, options.without_unset(fields))
        if checked.wants_task_defaults:
            raise click.UsageError("a broadcast takes no --task-defaults, as it uses no queue")
        run = client.request("jobs.broadcast", checked.job.to_dict())
        runs.print_or_wait(client, run["id"], wait=wait, as_json=as_json)
        return
    handle = client.submit(job, **options.without_unset(fields))
    if not wait:
        output.print_answer({"id": handle.id}, as_json=as_json, text=handle.id)
        return
    _wait_for_job(handle)
    if fields["key"] and (first := handle.status().id) != handle.id:
        output.say(f"That key was taken: this is the outcome of job {first}.", err=True)
    if as_json:
        output.print_json(client.request("jobs.get", {"id": handle.id}))
    result = handle.result()  # With --json too: it raises unless the job succeeded.
    if not as_json:
        output.say(json.dumps(result, ensure_ascii=False))  # Whole, since scripts read it.


def _wait_for_job(handle: "JobHandle[Any]") -> None:
    """Waits until a job is in a final state, and meanwhile prints what holds it up."""
    from broker_sched.cli import output
    from broker_sched.model import errors

    output.say(f"Waiting for job {handle.id}; it goes on if you stop waiting.", err=True)
    shown = None
    while not _finishes_within(handle, seconds=2):
        try:
            status = handle.status()
            line = f"{status.state}: {status.error.message}" if status.error else str(status.state)
            if status.state == "queued":
                line += f": no worker has taken it from queue {status.queue!r} yet"
        except (errors.BrokerUnavailable, errors.ServerUnavailable, errors.RequestFailed) as error:
            line = str(error)
        if line != shown:
            output.say(line, err=True)
            shown = line


def _finishes_within(handle: "JobHandle[Any]", seconds: float) -> bool:
    from broker_sched.model import errors

    try:
        handle.result(timeout=seconds)
    except (errors.JobFailed, errors.JobCancelled, errors.JobExpired, errors.JobSkipped):
        return True
    except errors.ResultTimeout:
        return False
    return True
