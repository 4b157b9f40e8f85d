"""`broker-sched worker`, `server` and `setup`."""

import re
import sys

import click

from broker_sched.cli import options


def _megabytes(_: object, __: object, text: str | None) -> int | None:
    if text is None:
        return None
    from pydantic import ByteSize, TypeAdapter

    with_unit = re.sub(r"(?i)i$", "iB", text.strip())  # Kubernetes writes 2GiB as 2Gi.
    try:
        size = TypeAdapter(ByteSize).validate_python(with_unit)
    except ValueError:
        size = ByteSize(0)
    if size < 10**6:
        raise click.BadParameter("give a size with its unit, like 500MB or 2GiB")
    return size // 10**6


def _address(_: object, __: object, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    host, _, port = text.strip().rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise click.BadParameter("give a port, like 8082 or 0.0.0.0:8082")
    return host or "127.0.0.1", int(port)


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
@click.option("--max-jobs", type=click.IntRange(1), help="Replace a process after this many jobs.")
@click.option(
    "--max-memory", metavar="SIZE", callback=_megabytes, help="Replace one above this, like 500MB."
)
@click.option(
    "--probes",
    metavar="[HOST:]PORT",
    callback=_address,
    help="Answer /healthz and /readyz there. The default host is 127.0.0.1.",
)
def worker(
    app: str | None,
    queues: list[str],
    concurrency: int,
    processes: int,
    grace: float,
    max_jobs: int | None,
    max_memory: int | None,
    probes: tuple[str, int] | None,
) -> None:
    """Run the jobs of APP, given as module:attribute; with none, only HTTP jobs."""
    from broker_sched import logs
    from broker_sched.settings import load_settings
    from broker_sched.tasks.loading import BARE_APP
    from broker_sched.worker.process.supervisor import WorkerOptions, supervise

    settings = load_settings()
    logs.configure(settings.log_level, settings.log_format)
    worker_options = WorkerOptions(
        app or BARE_APP, queues, concurrency, grace, max_jobs=max_jobs, max_megabytes=max_memory
    )
    if not supervise(worker_options, processes, probes):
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

    from broker_sched.amqp.connection import ChannelSession, Connection
    from broker_sched.amqp.high_lane import HighLane
    from broker_sched.amqp.reconnector import Reconnector
    from broker_sched.amqp.topology import Names

    loaded = options.configured(app)
    settings = loaded._settings
    queues = sorted({*loaded._registry.queues(), *queues})

    async def declare(connection: Connection) -> None:
        await connection.declare(settings, queues)
        await HighLane(Names(settings.namespace)).declare(connection)

    async def connect() -> None:
        reconnector = Reconnector(
            settings, "setup", lambda url: ChannelSession.open(url, "setup", declare)
        )
        await reconnector.get_within(settings.submit_timeout)
        await reconnector.close()

    asyncio.run(connect())
    click.echo(f"Namespace {settings.namespace} is ready, with queues: {', '.join(queues)}")
