"""`broker-sched outbox`."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from broker_sched.cli import options

if TYPE_CHECKING:
    from broker_sched.transactional.table import OutboxTable

_MOST_LISTED = 20
_VARIABLE = "BROKER_SCHED_OUTBOX_URL"


def _or_from_env_file(_: object, __: object, given: str | None) -> str:
    if given is not None:
        return given
    import dotenv

    try:
        found = dotenv.dotenv_values(".env", encoding="utf-8-sig").get(_VARIABLE)
    except UnicodeDecodeError:
        raise click.UsageError(".env is not UTF-8: save it again with that encoding") from None
    if not found:
        raise click.UsageError(
            "give the DATABASE_URL of your application's own database, such as sqlite:///shop.db, "
            f"or set {_VARIABLE}"
        )
    return found


_database = click.argument(
    "database_url", envvar=_VARIABLE, required=False, callback=_or_from_env_file
)


@click.group()
def outbox() -> None:
    """Make and empty the table for jobs that are submitted inside your own transactions.

    DATABASE_URL is that of your application's database. To keep its password out of the list of
    processes, set BROKER_SCHED_OUTBOX_URL instead.
    """


@outbox.command()
@_database
@click.option("--sql", is_flag=True, help="Only print the statements, for your own migration.")
def create(database_url: str, sql: bool) -> None:
    """Make the table, unless it is there."""
    from broker_sched.cli import output
    from broker_sched.transactional.table import STATEMENTS

    with _opened(database_url) as table:
        if sql:
            click.echo("".join(f"{statement};\n" for statement in STATEMENTS[table.kind]), nl=False)
            return
        table.create()
        output.say(f"The outbox table is ready in {table.place}.")


@outbox.command()
@_database
@click.option("--app", metavar="APP", help="Take the settings of this app, as module:attribute.")
def relay(database_url: str, app: str | None) -> None:
    """Forward committed rows to the broker, until it is stopped. Any number of relays may run.

    DATABASE_URL is that of your application's database. If your code passes the broker or the
    namespace to App, give --app too.
    """
    from broker_sched.transactional import relay as forwarding
    from broker_sched.worker.process.supervisor import StopSignals

    signals = StopSignals()
    loaded: Any = options.configured(app)
    with _opened(database_url) as table, loaded._client() as client:
        table.check()
        # Now, so that a wrong setting shows at once, and the first job is not late.
        client._run(lambda session: session.connect(client._settings.connect_timeout))
        forwarding.log.info(
            "the relay is ready: from %s to namespace %s", table.place, client._settings.namespace
        )
        forwarding.run(table, client, should_stop=lambda: signals.count > 0)


@outbox.command()
@_database
@options.as_json
def status(database_url: str, as_json: bool) -> None:
    """Count the rows that wait, and list those that are set aside."""
    from broker_sched.cli import output

    with _opened(database_url) as table:
        table.check()
        found = table.status(_MOST_LISTED)
    if as_json:
        listed = [row._asdict() for row in found.first_set_aside]
        output.print_json(found._asdict() | {"first_set_aside": listed})
        return
    oldest = None if found.oldest_age is None else f"{found.oldest_age:,.1f} s old"
    output.fields(
        {"waiting": f"{found.waiting:,}", "oldest": oldest, "set aside": f"{found.set_aside:,}"}
    )
    for seq, error in found.first_set_aside:
        output.say(f"row {seq}: {error}")


@contextlib.contextmanager
def _opened(database_url: str) -> Iterator["OutboxTable"]:
    from broker_sched.model.errors import ConfigError
    from broker_sched.transactional.table import DatabaseFailed, OutboxTable

    with contextlib.closing(OutboxTable(database_url)) as table:
        try:
            yield table
        except DatabaseFailed as error:
            raise ConfigError(f"cannot use the database {table.place}: {error}") from None
