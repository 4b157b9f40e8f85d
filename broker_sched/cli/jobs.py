"""`broker-sched jobs`."""

from typing import Any

import click

from broker_sched.cli import options
from broker_sched.model.states import State


@click.group()
def jobs() -> None:
    """List and inspect jobs."""


@jobs.command("list")
@click.option("--state", type=click.Choice([str(s) for s in State], case_sensitive=False))
@options.filters
@options.paging
def list_(limit: int, as_json: bool, **wanted: Any) -> None:
    """List jobs, newest first."""
    from broker_sched.cli import output

    output.list_jobs(options.connect(), "jobs.list", options.given(wanted), limit, as_json)


@jobs.command()
@click.argument("job_id", metavar="ID")
@options.as_json
def show(job_id: str, as_json: bool) -> None:
    """Show a job with its arguments, result and attempts."""
    from broker_sched.cli import output

    job = options.connect().request("jobs.get", {"id": job_id})
    (output.print_json if as_json else output.show_job)(job)
