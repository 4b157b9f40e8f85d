"""Starts `broker-sched` by forking a process that has done the imports.

It is a real process all the same. The imports would otherwise take half of the suite's time.
"""

import atexit
import multiprocessing
import os
import subprocess
import sys

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *(f"broker_sched.{name}" for name in ("app", "cli.main", "cli.output", "web.serving")),
        *("broker_sched.web.process", "psycopg", "sqlalchemy.dialects.sqlite", __name__),
    ]
)


class Forked:
    """What the tests use of `subprocess.Popen`."""

    def __init__(self, args, folder, env, log):
        self.args = ["broker-sched", *args]
        self._process = _context.Process(target=_run, args=(args, folder, env, log))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds):
        self._process.join(seconds)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, seconds)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _run(args, folder, env, log):
    from broker_sched.cli.main import main

    os.setsid()
    os.chdir(folder)
    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [str(folder), *env["PYTHONPATH"].split(os.pathsep)]
    try:
        main(args, "broker-sched")
    finally:
        atexit._run_exitfuncs()
