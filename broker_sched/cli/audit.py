"""`broker-sched audit`."""

import click

from broker_sched.cli import options


@click.command()
@click.option("--repairs", is_flag=True, help="List what the rescuer has repaired instead.")
@options.paging
def audit(repairs: bool, limit: int, as_json: bool) -> None:
    """List who has changed what, newest first."""
    from broker_sched.cli import output

    def show(entries: list[output.Data]) -> None:
        for entry in entries:
            output.say(f"{output.short_time(entry['at'])}  {entry['change']}, by {entry['source']}")

    params = {"repairs": True} if repairs else {}
    output.print_list(
        options.connect(),
        "audit.list",
        params,
        limit=limit,
        as_json=as_json,
        show=show,
        noun="entries",
    )
