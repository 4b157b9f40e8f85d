"""The command `broker-sched-celery`."""

import collections
import json
import pkgutil
import sys
from pathlib import Path

import click
from celery import Celery

from broker_sched import BrokerSchedError
from broker_sched_celery import report
from broker_sched_celery.adoption import AdoptedApp, Adoption, adopt
from broker_sched_celery.giving_back import give_back

_USUAL_NAMES = ("{}:app", "{}:celery", "{}.celery:app")
"""Where `celery -A` looks, given only a module."""


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Move a Celery project to broker-sched, and back.

    APP is module:attribute, and names either the Celery app or what adopt() has returned.
    """


@main.command()
@click.argument("app")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def check(app: str, as_json: bool) -> None:
    """Say what carries over, what differs and what is not supported.

    It changes nothing, and needs no broker. It exits with 1 if something is not supported.
    """
    findings = _load(app).findings()
    counts = collections.Counter(finding.verdict for finding in findings)
    if as_json:
        click.echo(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        for verdict in (report.CARRIES_OVER, report.DIFFERS, report.UNSUPPORTED):
            click.secho(f"{verdict.capitalize()}: {counts[verdict]}", bold=True)
            for _, subject, detail in (each for each in findings if each.verdict == verdict):
                click.echo(f"  {subject}: {detail}" if detail else f"  {subject}")
    sys.exit(1 if counts[report.UNSUPPORTED] else 0)


@main.command("give-back")
@click.argument("app")
def give_back_command(app: str) -> None:
    """Send all unfinished jobs back to Celery's queues, and remove beat's schedules.

    Stop broker-sched's workers first, and leave a server running. It is safe to run again.
    """
    adoption = _load(app)
    try:
        sent, left = give_back(adoption)
    except BrokerSchedError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"Jobs given back to Celery: {sent}")
    if left:
        raise click.ClickException(
            f"jobs not given back: {left}. See `broker-sched jobs list`, `dead list` and "
            "`queues list`, and then run this again"
        )


def _load(spec: str) -> Adoption:
    sys.path.insert(0, str(Path.cwd()))
    spec = spec.strip()
    for name in [spec] if ":" in spec else [form.format(spec) for form in _USUAL_NAMES]:
        module, _, attribute = name.partition(":")
        try:
            found = getattr(pkgutil.resolve_name(f"{module}:"), attribute, None)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            continue
        except ValueError:
            break
        found = adopt(found) if isinstance(found, Celery) else found
        if isinstance(found, AdoptedApp):
            found._adoption.import_tasks()
            return found._adoption
    raise click.BadParameter(f"{spec!r} is no Celery app and no adopted one", param_hint="APP")
