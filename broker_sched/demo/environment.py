"""An app for a demo, which leaves no process, file or queue behind."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from broker_sched.amqp.errors import ConnectionLost
from broker_sched.app import App
from broker_sched.local.broker import LocalBroker
from broker_sched.local.install import DEFAULT_VERSION, rabbitmq_folders
from broker_sched.local.scratch import new_namespace, remove_namespace
from broker_sched.model.errors import ConfigError
from broker_sched.processes import interrupt_on_any_stop_signal
from broker_sched.settings import load_settings


@contextlib.contextmanager
def throwaway_app(console: Console, queues: list[str]) -> Iterator[App]:
    interrupt_on_any_stop_signal()
    # Log lines would break up a demo's own output, which shows the same events.
    logging.getLogger("broker_sched").addHandler(logging.NullHandler())
    namespace = new_namespace("demo")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="broker-sched-demo-")))
        if (settings := load_settings()).url is None:
            url = _private_broker(stack, folder, console)
        else:
            url = settings.urls()[0]
            console.print(f"Using the broker in BROKER_SCHED_URL, with the namespace {namespace}.")

            @stack.callback
            def clean_up() -> None:
                with contextlib.suppress(ConnectionLost, ConfigError):
                    remove_namespace(url, namespace, queues)

        # Only classic queues sort all ten priorities, which the demo shows.
        yield App(
            "demo",
            url=url,
            namespace=namespace,
            queue_type="classic",
            database_url=f"sqlite:///{folder}/jobs.db",
        )


def _private_broker(stack: contextlib.ExitStack, folder: Path, console: Console) -> str:
    # Any download happens now: its progress bar cannot share the terminal with the spinner.
    rabbitmq_folders(DEFAULT_VERSION)
    broker = LocalBroker(folder)
    stack.callback(broker.kill)
    with console.status("Starting a private RabbitMQ, which takes about ten seconds"):
        broker.start()
    return broker.url
