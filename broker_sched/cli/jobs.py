"""`broker-sched jobs`."""

from typing import Any

import click

from broker_sched.cli import options

_pick = options.together(
    click.argument("id", required=False),
    click.option("--task", help="With --key, instead of an ID."),
    click.option("--key"),
)


@click.group()
def jobs() -> None:
    """List, inspect, cancel and move jobs."""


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
@_pick
@options.as_json
def cancel(as_json: bool, **pick: Any) -> None:
    """Cancel a job, by ID or by task and key. Exits with 1 if it has finished."""
    from broker_sched.cli import output

    output.cancelled(options.connect().request("jobs.cancel", options.given(pick)), as_json)


@jobs.command()
@_pick
@options.when
@options.as_json
def move(as_json: bool, **params: Any) -> None:
    """Give a scheduled job another time."""
    from broker_sched.cli import output

    job = options.connect().request("jobs.move", options.given(params))
    summary = f"Job {job['id']} is {job['state']}, for {output.exact_time(job['run_at'])}."
    output.print_json(job) if as_json else output.say(summary)
