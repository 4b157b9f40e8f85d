"""`broker-sched jobs`."""

from typing import TYPE_CHECKING, Any

import click

from broker_sched.cli import bulk, options

if TYPE_CHECKING:
    from broker_sched.client.sync import Client

_CANCEL = bulk.Change(
    "jobs.cancel_many",
    verb="cancel",
    past_tense="Cancelled",
    noun="job",
    applies_to="unfinished job",
)
_RESEND = bulk.Change(
    "jobs.resend",
    verb="resend",
    past_tense="Resent",
    noun="job",
    applies_to="job that an empty queue lacks",
    can_select=False,
)
_RETRY = bulk.Change(
    "jobs.retry_many",
    verb="retry",
    past_tense="Retried",
    noun="job",
    applies_to="failed or cancelled job",
)


@click.group()
def jobs() -> None:
    """List, inspect, cancel, retry, move and signal jobs."""


@jobs.command("list")
@options.state
@options.filters
@options.paging
def list_(limit: int, as_json: bool, **filters: Any) -> None:
    """List jobs, newest first."""
    from broker_sched.cli import job_views, output

    output.print_list(
        options.connect(),
        "jobs.list",
        options.without_unset(filters),
        limit=limit,
        as_json=as_json,
        show=job_views.show_jobs,
        noun="jobs",
    )


@jobs.command()
@click.argument("job_id", metavar="ID")
@options.as_json
def show(job_id: str, as_json: bool) -> None:
    """Show a job with its arguments, result and attempts, and a durable function's steps."""
    from broker_sched.cli import job_views, output

    client = options.connect()
    job = client.request("jobs.get", {"id": job_id})
    if job["has_journal"]:
        job |= _timeline(client, job["id"])
    if as_json:
        output.print_json(job)
    else:
        job_views.show_job(job)


@jobs.command()
@click.argument("job_id", metavar="ID")
@options.as_json
def logs(job_id: str, as_json: bool) -> None:
    """Show what a job has logged, by attempt."""
    from broker_sched.cli import job_views, output

    found = options.connect().request("jobs.logs", {"id": job_id})["logs"]
    if as_json or not found:
        output.print_answer(found, as_json=as_json, text="It has logged nothing.")
    else:
        job_views.show_logs(found)


def _timeline(client: "Client", job_id: str) -> dict[str, Any]:
    page: dict[str, Any] = {"cursor": "0"}
    steps = []
    while page["cursor"] is not None:
        page = client.request("jobs.steps", {"id": job_id, "limit": 1000, "cursor": page["cursor"]})
        steps += page["steps"]
    return {"steps": steps, "signals": page["signals"]}


@jobs.command()
@click.argument("words", nargs=-1, required=True, metavar="[ID] NAME [PAYLOAD]")
@click.option("--task", help="With --key, instead of an ID.")
@click.option("--key")
@click.option("--signal-id", help="A second signal with this id does nothing.")
@options.as_json
def signal(words: tuple[str, ...], as_json: bool, **params: Any) -> None:
    """Send a signal to a durable function.

    The payload is JSON if it parses as JSON, and text otherwise.
    """
    from broker_sched.cli import output

    names = ["name", "payload"] if params["task"] or params["key"] else ["id", "name", "payload"]
    if not len(names) - 1 <= len(words) <= len(names):
        raise click.UsageError("give an ID or --task and --key, then a NAME and perhaps a PAYLOAD")
    params = options.without_unset(params) | dict(zip(names, words, strict=False))
    if "payload" in params:
        params["payload"] = options.parse_value(params["payload"])
    answer = options.connect().request("jobs.signal", params)
    what = "had that signal already" if answer["is_repeat"] else "has the signal"
    output.print_answer(answer, as_json=as_json, text=f"Job {answer['id']} {what}.")


@jobs.command()
@click.option("--window", type=options.SECONDS, default="1d", help="How far back, up to a day.")
@click.option("--queue", help="Rates and times of this queue only.")
@options.as_json
@click.option("--task", help="Counts and percentiles of this task, for up to a week.")
def stats(window: float, queue: str | None, as_json: bool, task: str | None) -> None:
    """Show totals, the success rate and average times."""
    from broker_sched.cli import job_views, output

    if task and queue:
        raise click.UsageError("give --task or --queue, not both")
    op, which = ("tasks.stats", {"name": task}) if task else ("server.stats", {"queue": queue})
    found = options.connect().request(op, {"window": round(window), **which})
    if as_json:
        output.print_json(found)
    else:
        (job_views.show_task_stats if task else job_views.show_stats)(found)


@jobs.command()
@options.state
@bulk.arguments
def cancel(everything: bool, yes: bool, as_json: bool, **filters: Any) -> None:
    """Cancel jobs: by id, by task and key, or by filter.

    For one job it says how sure the cancel is, and exits with 1 if the job has finished.
    """
    from broker_sched.cli import output

    given = options.without_unset(filters)
    if given.keys() == {"ids"} and len(given["ids"]) == 1:
        one_job = {"id": given["ids"][0]}
    elif given.keys() == {"task", "key"}:
        one_job = given
    else:
        bulk.apply(_CANCEL, everything=everything, yes=yes, as_json=as_json, **filters)
        return
    output.print_cancel_outcome(options.connect().request("jobs.cancel", one_job), as_json)


@jobs.command()
@options.state
@bulk.arguments
def retry(**arguments: Any) -> None:
    """Run failed or cancelled jobs again, by id or filter.

    A filter takes cancelled jobs only with --state cancelled.
    """
    bulk.apply(_RETRY, **arguments)


@jobs.command()
@bulk.arguments
@click.option("--force", is_flag=True, help="Also from queues that are not empty.")
def resend(force: bool, **arguments: Any) -> None:
    """Run lost jobs again, and those that show as queued though their queue is empty.

    That happens when a queue is purged. After a restore of the database, a lost job has probably
    run already. With --force, a job that the broker does have runs twice.
    """
    hint = "" if force else "Only empty queues count. For a busy one, add --force --until TIME."
    bulk.apply(_RESEND._replace(params={"force": force}, hint_if_none=hint), **arguments)


@jobs.command()
@click.argument("id", required=False)
@click.option("--task", help="With --key, instead of an ID.")
@click.option("--key")
@options.when
@options.as_json
def move(as_json: bool, **params: Any) -> None:
    """Give a scheduled job another time."""
    from broker_sched.cli import output

    job = options.connect().request("jobs.move", options.without_unset(params))
    summary = f"Job {job['id']} is {job['state']}, for {output.exact_time(job['run_at'])}."
    output.print_answer(job, as_json=as_json, text=summary)
