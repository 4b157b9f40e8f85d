"""From a job to a program, and from its exit code to the job's outcome."""

import errno
import os
import signal
from typing import Any

from broker_sched import GiveUp
from broker_sched.hooks import Execution, WorkerInfo
from broker_sched_shell import process_group
from broker_sched_shell.commands import Command

_PREFIX = "BROKER_SCHED_"
_LONGEST_EXCERPT = 1500


class ProgramFailed(Exception):
    """The program did not start, or ended badly. The job is retried."""


class ShellExecutor:
    async def start(self, worker: WorkerInfo) -> None:
        pass

    async def run(self, execution: Execution) -> dict[str, Any]:
        command = execution.options.get("command")
        if not isinstance(command, Command) or len(execution.options) > 1:
            raise GiveUp("a shell task needs executor_options=broker_sched_shell.command(...)")
        argv, stdin = command.fill(*execution.arguments())
        env = _environment(execution) | dict(command.env)
        try:
            ending = await process_group.run(
                argv, stdin, command.max_output, cwd=command.cwd, env=env
            )
        except OSError as error:
            kind = GiveUp if error.errno == errno.E2BIG else ProgramFailed
            raise kind(f"{argv[0]} did not start: {error}") from None
        if ending.code not in command.ok_codes:
            kind = GiveUp if ending.code in command.give_up_codes else ProgramFailed
            raise kind(f"{argv[0]} {_describe(ending)}")
        return {
            "exit_code": ending.code,
            "stdout": ending.stdout,
            "stderr": ending.stderr,
            "truncated": ending.truncated,
        }

    async def stop(self) -> None:
        pass


def _environment(execution: Execution) -> dict[str, str]:
    """Without the worker's settings, which hold its passwords."""
    job = execution.job
    inherited = {k: v for k, v in os.environ.items() if not k.upper().startswith(_PREFIX)}
    job_id = job.id.replace("\0", "")
    return inherited | {f"{_PREFIX}JOB_ID": job_id, f"{_PREFIX}ATTEMPT": str(job.attempt)}


def _describe(ending: process_group.Ending) -> str:
    how = f"exited with code {ending.code}"
    if ending.code < 0:
        how = f"was killed by signal {-ending.code} ({signal.strsignal(-ending.code)})"
    said = ending.stderr.strip() or ending.stdout.strip()
    return f"{how}: {said[-_LONGEST_EXCERPT:]}" if said else how
