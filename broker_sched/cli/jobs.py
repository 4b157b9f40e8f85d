"""`broker-sched jobs`."""

from typing import Any

import click

from broker_sched.cli import bulk, options

_CANCEL = bulk.Change("jobs.cancel_many", "cancel", "Cancelled", "job", "unfinished job")
_RESEND = bulk.Change("jobs.resend", "resend", "Resent", "job", "job that an empty queue lacks")
_RETRY = bulk.Change("jobs.retry_many", "retry", "Retried", "job", "failed or cancelled job")


@click.group()
def jobs() -> None:
    """List, inspect, cancel, retry and move jobs."""


@jobs.command("list")
@options.state
@options.filters
@options.paging
def list_(limit: int, as_json: bool, **wanted: Any) -> None:
    """List jobs, newest first."""
    from broker_sched.cli import job_views, output

    params = options.given(wanted)
    output.listing(
        options.connect(), "jobs.list", params, limit, as_json, job_views.show_jobs, "jobs"
    )


@jobs.command()
@click.argument("job_id", metavar="ID")
@options.as_json
def show(job_id: str, as_json: bool) -> None:
    """Show a job with its arguments, result and attempts."""
    from broker_sched.cli import job_views, output

    job = options.connect().request("jobs.get", {"id": job_id})
    (output.print_json if as_json else job_views.show_job)(job)


@jobs.command()
@click.option("--window", type=options.SECONDS, default="1d", help="How far back, up to a day.")
@click.option("--queue", help="Rates and times of this queue only.")
@options.as_json
def stats(window: float, queue: str | None, as_json: bool) -> None:
    """Show totals, the success rate and average times."""
    from broker_sched.cli import job_views, output

    found = options.connect().request("server.stats", {"window": round(window), "queue": queue})
    (output.print_json if as_json else job_views.show_stats)(found)


@jobs.command()
@options.state
@bulk.arguments
def cancel(everything: bool, yes: bool, as_json: bool, **wanted: Any) -> None:
    """Cancel jobs: by id, by task and key, or by filter.

    For one job it says how sure the cancel is, and exits with 1 if the job has finished.
    """
    from broker_sched.cli import output

    pick = options.given(wanted)
    if pick.keys() == {"ids"} and len(pick["ids"]) == 1:
        pick = {"id": pick["ids"][0]}
    elif pick.keys() != {"task", "key"}:
        return bulk.apply(_CANCEL, everything, yes, as_json, **wanted)
    return output.cancelled(options.connect().request("jobs.cancel", pick), as_json)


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
    """Send again the jobs that show as queued, though their queue is empty.

    That happens when a queue is purged. With --force, a job that the broker does have runs twice.
    """
    hint = "" if force else "Only empty queues count. For a busy one, add --force --until TIME."
    bulk.apply(_RESEND._replace(params={"force": force}, if_none=hint), **arguments)


@jobs.command()
@click.argument("id", required=False)
@click.option("--task", help="With --key, instead of an ID.")
@click.option("--key")
@options.when
@options.as_json
def move(as_json: bool, **params: Any) -> None:
    """Give a scheduled job another time."""
    from broker_sched.cli import output

    job = options.connect().request("jobs.move", options.given(params))
    summary = f"Job {job['id']} is {job['state']}, for {output.exact_time(job['run_at'])}."
    output.print_json(job) if as_json else output.say(summary)
