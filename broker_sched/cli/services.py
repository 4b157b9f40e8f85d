"""`broker-sched worker`, `server` and `setup`."""

import sys

import click

from broker_sched.cli import options


@click.command()
@click.argument("app", required=False)
@options.queues("A queue to consume; by default, all that the app's tasks name.")
@options.concurrency
@click.option("--processes", type=click.IntRange(1, 1000), default=1, help="Worker processes.")
@click.option(
    "--grace",
    type=click.FloatRange(0, 1e9),
    default=60,
    help="Seconds that running jobs get after SIGTERM.",
)
def worker(
    app: str | None, queues: list[str], concurrency: int, processes: int, grace: float
) -> None:
    """Run the jobs of APP, given as module:attribute; with none, only HTTP jobs."""
    from broker_sched import logs
    from broker_sched.settings import load_settings
    from broker_sched.tasks.loading import BARE_APP
    from broker_sched.worker.supervisor import WorkerOptions, supervise

    settings = load_settings()
    logs.configure(settings.log_level, settings.log_format)
    if not supervise(WorkerOptions(app or BARE_APP, queues, concurrency, grace), processes):
        sys.exit(1)


@click.command()
@click.argument("app", required=False)
def server(app: str | None) -> None:
    """Record jobs, release those that wait, and answer requests.

    With APP, it takes the app's settings, declares its queues and syncs its schedules.
    """
    from broker_sched.web.process import serve

    serve(options.configured(app))


@click.command()
@click.argument("app", required=False)
@options.queues("Another queue to declare.")
def setup(app: str | None, queues: list[str]) -> None:
    """Declare the exchanges and queues.

    Workers and servers do so too. Use this to publish from other clients before they have run.
    """
    import asyncio

    from broker_sched.amqp.connection import Connection
    from broker_sched.amqp.link import Link
    from broker_sched.amqp.topology import Names
    from broker_sched.amqp.wire import Wire

    loaded = options.configured(app)
    settings, queues = loaded._settings, sorted({*loaded._registry.queues(), *queues})

    async def declare(connection: Connection) -> None:
        await connection.declare(Names(settings.namespace), queues)

    async def connect() -> None:
        link = Link(settings, "setup", lambda url: Wire.open(url, "setup", declare))
        await link.get_within(settings.submit_timeout)
        await link.close()

    asyncio.run(connect())
    click.echo(f"Namespace {settings.namespace} is ready, with queues: {', '.join(queues)}")
