"""Runs a job's program, and turns its exit code into the job's outcome."""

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
            completed = await process_group.run(
                argv, stdin, command.max_output, cwd=command.cwd, env=env
            )
        except OSError as error:
            kind = GiveUp if error.errno == errno.E2BIG else ProgramFailed
            raise kind(f"{argv[0]} did not start: {error}") from None
        if completed.code not in command.ok_codes:
            kind = GiveUp if completed.code in command.give_up_codes else ProgramFailed
            raise kind(f"{argv[0]} {_describe(completed)}")
        return {
            "exit_code": completed.code,
            "stdout": completed.stdout,
            "stderr": completed.stderr,
            "truncated": completed.truncated,
        }

    async def stop(self) -> None:
        pass


def _environment(execution: Execution) -> dict[str, str]:
    """Returns the program's environment. The worker's settings hold passwords, and are left out."""
    job = execution.job
    inherited = {k: v for k, v in os.environ.items() if not k.upper().startswith(_PREFIX)}
    job_id = job.id.replace("\0", "")
    return inherited | {f"{_PREFIX}JOB_ID": job_id, f"{_PREFIX}ATTEMPT": str(job.attempt)}


def _describe(completed: process_group.Completed) -> str:
    how = f"exited with code {completed.code}"
    if completed.code < 0:
        how = f"was killed by signal {-completed.code} ({signal.strsignal(-completed.code)})"
    output = completed.stderr.strip() or completed.stdout.strip()
    return f"{how}: {output[-_LONGEST_EXCERPT:]}" if output else how
