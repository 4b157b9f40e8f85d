"""The entry point. Commands import what they need when they run, so that `--help` is quick."""

import sys
from typing import Any

import click

from broker_sched.cli import (
    aside,
    audit,
    dead,
    doctor,
    jobs,
    limits,
    local,
    outbox,
    plugins,
    programs,
    queues,
    runs,
    schedules,
    submit,
    workers,
)
from broker_sched.model.errors import BrokerSchedError, InvalidJob, RequestFailed

BAD_USAGE = 2
INTERRUPTED = 130


class _Commands(click.Group):
    """Turns our errors into a message and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokerSchedError as error:
            from broker_sched.logs import explain

            click.echo(explain(error), err=True)
            is_refused = isinstance(error, RequestFailed) and error.code == "invalid_request"
            sys.exit(BAD_USAGE if is_refused or isinstance(error, InvalidJob) else 1)
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)


@click.group(
    cls=_Commands,
    commands=[
        local.demo,
        local.dev,
        programs.worker,
        programs.server,
        programs.setup,
        submit.submit,
        jobs.jobs,
        dead.dead,
        runs.runs,
        schedules.schedules,
        queues.queues,
        workers.workers,
        aside.aside,
        audit.audit,
        limits.limits,
        outbox.outbox,
        plugins.plugins,
        doctor.doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="broker-sched")
def main() -> None:
    """A task scheduler on RabbitMQ.

    Settings come from BROKER_SCHED_* variables and from .env. Without BROKER_SCHED_URL, commands
    use the broker that `broker-sched dev` runs in this folder.
    """
