"""Starts `broker-sched`, and a worker's first process, by forking one that has done the imports.

They are real processes all the same. The imports would otherwise take half of the suite's time.
"""

import atexit
import logging
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys

from broker_sched import processes

_context = multiprocessing.get_context("forkserver")
_OURS = ("app", "cli.main", "cli.output", "web.serving", "web.process", "worker.worker")
_context.set_forkserver_preload(
    [*(f"broker_sched.{name}" for name in _OURS), "psycopg", "sqlalchemy.dialects.sqlite", __name__]
)
_spawn = processes.spawn


class Forked:
    """What the tests and a supervisor use of `subprocess.Popen`."""

    def __init__(self, context, target, args, *more):
        self.args = ["broker-sched", *args]
        self._process = context.Process(target=target, args=(args, *more))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds=None):
        self._process.join(seconds)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, seconds)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def fork(args, folder, env, *, stdout, stderr):
    """Starts `broker-sched ARGS`, which appends its output to the two files."""
    return Forked(_context, _run, [str(arg) for arg in args], folder, env, stdout, stderr)


def _run(args, folder, env, stdout, stderr):
    from broker_sched.cli.main import main

    os.setsid()
    os.chdir(folder)
    for descriptor, file in ((1, stdout), (2, stderr)):
        with file.open("ab") as output:
            os.dup2(output.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [str(folder), *env["PYTHONPATH"].split(os.pathsep)]
    if args[0] == "worker" and not {"--probes", "--max-memory"} & set(args):
        processes.spawn = _fork_once
    try:
        main(args, "broker-sched")
    finally:
        atexit._run_exitfuncs()


def _fork_once(module, *args, pass_fds):
    processes.spawn = _spawn
    return Forked(multiprocessing.get_context("fork"), _run_module, [module, *args])


def _run_module(args):
    os.setsid()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    logging.root.handlers.clear()
    sys.argv = [args[0], str(os.getppid()), *args[1:]]
    try:
        runpy.run_module(args[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()
