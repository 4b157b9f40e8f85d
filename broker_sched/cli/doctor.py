"""`broker-sched doctor`."""

import textwrap

import click

from broker_sched.cli import options

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command()
@options.as_json
@click.option(
    "--management-url",
    metavar="URL",
    help="RabbitMQ's management pages, from which it then reads the policies.",
)
def doctor(as_json: bool, management_url: str | None) -> None:
    """Check the broker, the server and the workers, and say how to fix what is wrong.

    Exits with 1 if it finds a problem, and with 0 if it finds only warnings.
    """
    from broker_sched.cli import checks, output
    from broker_sched.logs import printable

    findings = list(checks.run_all(options.connect(), management_url))
    if as_json:
        output.print_json([finding._asdict() for finding in findings])
    else:
        for check, verdict, detail, fix in findings:
            label = click.style(f"{verdict:<8}", fg=_COLOURS[verdict])
            click.echo(f"{label} {check:<12}{printable(detail)}")
            if fix:
                click.echo(textwrap.indent(f"Fix: {printable(fix)}", " " * 21))
    if any(finding.verdict == "problem" for finding in findings):
        raise click.exceptions.Exit(1)
