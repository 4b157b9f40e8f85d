"""Options that several commands share, and the reading of what people type for them."""

import os
import socket
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

import click

from broker_sched.model.states import State
from broker_sched.model.times import read_duration, read_time_or_age

if TYPE_CHECKING:
    from broker_sched.client.sync import Client
    from broker_sched.tasks.loading import BaseApp

F = TypeVar("F", bound=Callable[..., Any])

BULK_TIMEOUT = 600


def connect() -> "Client":
    """Returns a client that is closed when the command ends."""
    from broker_sched import logs
    from broker_sched.client.sync import Client

    client = Client()
    user = os.environ.get("SUDO_USER") or os.environ.get("USER") or f"uid {os.getuid()}"
    client._builder.operator = ascii(f"{user}@{socket.gethostname()}")[1:-1]
    logs.configure("warning", client._settings.log_format)
    return click.get_current_context().with_resource(client)


def configured(app: str | None) -> "BaseApp":
    """Loads the app, or one with no tasks, and sets up logging from its settings."""
    from broker_sched import logs
    from broker_sched.tasks import loading

    loaded = loading.load(loading.parse(app or loading.BARE_APP))
    logs.configure(loaded._settings.log_level, loaded._settings.log_format)
    return loaded


def _queue_names(_: object, __: object, given: Sequence[str]) -> list[str]:
    from broker_sched.model.job import read_queue_name

    try:
        return [read_queue_name(name) for names in given for name in names.split(",")]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def time_or_age(_: object, __: object, text: str | None) -> datetime | None:
    """Reads an option that is a time, or an age like 15m."""
    if text is None:
        return None
    try:
        return read_time_or_age(text, "the time")
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


class _Seconds(click.ParamType[float]):
    name = "duration"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            return read_duration(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


def parse_value(text: str) -> Any:
    """Reads an argument as JSON if it parses as JSON, and as text otherwise."""
    from broker_sched.model import codec

    try:
        return codec.decode(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[")):
            raise click.UsageError(
                f'an argument starts like JSON but is none ({error}); for text, put it in "quotes"'
            ) from None
        return text


def parse_pair(text: str) -> tuple[str, Any]:
    name, equals, given = text.partition("=")
    if not equals:
        raise click.UsageError("expected NAME=VALUE")
    return name.strip(), parse_value(given)


def combine(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Makes one decorator out of several."""

    def apply(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def queues(purpose: str) -> Callable[[F], F]:
    return click.option(
        "-q",
        "--queue",
        "queues",
        multiple=True,
        metavar="NAME",
        callback=_queue_names,
        help=f"{purpose} Repeat it, or separate names with commas.",
    )


SECONDS = _Seconds()
state = click.option("--state", type=click.Choice([str(s) for s in State], case_sensitive=False))
kwargs = click.option(
    "-k", "--kwarg", "pairs", multiple=True, metavar="NAME=VALUE", help="A keyword argument."
)
meta = click.option(
    "--meta",
    multiple=True,
    metavar="NAME=VALUE",
    callback=lambda _, __, pairs: dict(map(parse_pair, pairs)) or None,
    help="An entry of the job's meta.",
)
when = combine(
    click.option("--run-at", help="A time with an offset, like 2027-01-31T09:00Z."),
    click.option("--delay", type=SECONDS, help="Seconds from now, or like 30m."),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
concurrency = click.option(
    "-c",
    "--concurrency",
    type=click.IntRange(1, 10_000),
    default=8,
    help="Jobs that each process runs at once.",
)


def _meta_filter(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> Any:
    from broker_sched.model.labels import read_entries

    try:
        return read_entries(texts) or None
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


filters: Callable[[Any], Any] = combine(
    click.option("--task", help="Only jobs of this task."),
    click.option("--queue", help="Only jobs of this queue."),
    click.option(
        "--reason",
        type=lambda text: text.strip().lower(),
        metavar="CODE",
        help="Only this reason, such as timeout.",
    ),
    click.option("--key", help="Only jobs with this key."),
    click.option(
        "--meta",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_meta_filter,
        help="Only jobs with this entry in their meta. Repeat it for several.",
    ),
    click.option("--run", "run_id", help="Only jobs of this run."),
    click.option("--schedule", help="Only jobs that this schedule started."),
    click.option("--worker", help="Only jobs whose latest attempt was on this worker."),
    click.option("--fair-key", help="Only jobs with this fair key."),
    click.option("--error-type", help="Only this exception, such as ValueError."),
    click.option(
        "--since", callback=time_or_age, help="Submitted from then on: 15m, 2d, or a time."
    ),
    click.option("--until", callback=time_or_age, help="Submitted before then."),
)
paging: Callable[[Any], Any] = combine(
    click.option("-n", "--limit", type=click.IntRange(1), default=50, help="The most to list."),
    as_json,
)


def without_unset(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, (), [])}
