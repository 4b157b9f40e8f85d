"""`broker-sched demo` and `dev`."""

import sys

import click

from broker_sched.cli import options

_DEV_GRACE = 5


@click.command()
@click.option("--serve", is_flag=True, help="Keep a pretend shop busy behind the dashboard.")
def demo(serve: bool) -> None:
    """Watch a few real jobs run on a private RabbitMQ."""
    from broker_sched.demo import showcase, tour

    if serve:
        showcase.run()
    elif not tour.run():
        sys.exit(1)


@click.command()
@click.argument("app", required=False)
@options.queues("A queue to consume; by default, all that the app's tasks name.")
@options.concurrency
def dev(app: str | None, queues: list[str], concurrency: int) -> None:
    """Run a broker, a server and a worker that reloads on edits.

    With no APP, the worker runs only HTTP jobs. The data stays in .broker-sched.
    Commands and scripts in this folder find it with no setting.
    """
    from broker_sched.cli.dev import run
    from broker_sched.tasks.loading import BARE_APP
    from broker_sched.worker.process.supervisor import WorkerOptions

    worker = WorkerOptions(app or BARE_APP, queues, concurrency, _DEV_GRACE, is_dev=True)
    run(options.configured(app), worker)
