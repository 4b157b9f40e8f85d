"""Options that several commands share, and the reading of what people type for them."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from broker_sched.client.blocking import Client
    from broker_sched.settings import Settings

F = TypeVar("F", bound=Callable[..., Any])

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def connect() -> "Client":
    from broker_sched import logs
    from broker_sched.client.blocking import Client

    client = Client()
    logs.configure("warning", client._settings.log_format)
    return click.get_current_context().with_resource(client)


def configured(app: str | None) -> tuple["Settings", list[str]]:
    """The settings and queues of the app, if one is given. It also sets up logging."""
    from broker_sched import logs
    from broker_sched.model.job import DEFAULT_QUEUE
    from broker_sched.settings import load_settings
    from broker_sched.tasks import loading

    if app is None:
        settings, queues = load_settings(), [DEFAULT_QUEUE]
    else:
        loaded = loading.load(loading.parse(app))
        settings, queues = loaded._settings, loaded._registry.queues()
    logs.configure(settings.log_level, settings.log_format)
    return settings, queues


def _queue_names(_: object, __: object, given: Sequence[str]) -> list[str]:
    from broker_sched.model.job import read_queue_name

    try:
        return [read_queue_name(name) for names in given for name in names.split(",")]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _moment(_: object, __: object, text: str | None) -> datetime | None:
    if text is None:
        return None
    if age := re.fullmatch(r"(\d{1,5}(?:\.\d+)?) ?([smhd])", text.strip().lower()):
        return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise click.BadParameter("expected an age like 15m, or 2027-01-31T09:00Z") from None
    if moment.tzinfo is None:
        raise click.BadParameter("a time without an offset is ambiguous: add Z or +01:00")
    return moment


def _together(*options: Callable[[F], F]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def queues(purpose: str) -> Callable[[F], F]:
    return click.option(
        *("-q", "--queue", "queues"),
        multiple=True,
        metavar="NAME",
        callback=_queue_names,
        help=f"{purpose} Repeat it, or separate names with commas.",
    )


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
concurrency = click.option(
    *("-c", "--concurrency"),
    type=click.IntRange(1, 10_000),
    default=8,
    help="Jobs that each process runs at once.",
)
filters: Callable[[Any], Any] = _together(
    click.option("--task", help="Only jobs of this task."),
    click.option("--queue", help="Only jobs of this queue."),
    click.option(
        "--reason",
        type=lambda text: text.strip().lower(),
        metavar="CODE",
        help="Only this reason, such as timeout.",
    ),
    click.option("--error-type", help="Only this exception, such as ValueError."),
    click.option("--since", callback=_moment, help="Submitted from then on: 15m, 2d, or a time."),
    click.option("--until", callback=_moment, help="Submitted before then."),
)
paging: Callable[[Any], Any] = _together(
    click.option("-n", "--limit", type=click.IntRange(1), default=50, help="The most to list."),
    as_json,
)


def given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, (), [])}
