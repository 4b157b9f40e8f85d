"""The program of a child process: load the app, then run one job after another."""

import asyncio
import contextlib
import contextvars
import signal
import socket
import sys
import threading

import msgspec

from broker_sched import logs
from broker_sched.executors.process.frames import ChildReply, ChildRequest, Setup, encode
from broker_sched.hooks.loading import Plugins
from broker_sched.model.outcome import Outcome, describe, failure
from broker_sched.model.states import Reason
from broker_sched.processes import die_with_parent
from broker_sched.settings import Settings
from broker_sched.tasks import loading
from broker_sched.tasks.context import CurrentJob
from broker_sched.tasks.execution import Execution, await_function, run_async, run_plain
from broker_sched.tasks.registry import Registry


class _Child:
    def __init__(self, parent: socket.socket, loop: asyncio.Runner) -> None:
        self._parent = parent
        self._loop = loop
        self._sending = threading.Lock()

    def serve(self) -> None:
        with self._parent.makefile("rb") as lines:
            setup = msgspec.json.decode(lines.readline(), type=Setup)
            sys.path[:], sys.argv[:] = setup.path, setup.argv
            try:
                registry = loading.load(setup.locator)._registry
                logs.configure(setup.log_level, setup.log_format)
                registry.run_start_hooks(self._loop.run)
                settings = Settings.model_construct(disabled_plugins=setup.disabled_plugins)
                plugins = Plugins(settings, registry.plugins).checked()
                registry.add_plugin_tasks(plugins.tasks())
                plugins.activate("worker")
                self._wrappers = plugins.functions("wrap_execution")
            except Exception as error:
                self._send(
                    ChildReply(outcome=Outcome(reason=Reason.CRASHED, error=describe(error)))
                )
                return
            self._send(ChildReply())
            for line in lines:
                outcome = self._run(registry, msgspec.json.decode(line, type=ChildRequest), setup)
                # A later job's timeout kills this process, and would lose what is still buffered.
                for stream in (sys.stdout, sys.stderr):
                    with contextlib.suppress(OSError, ValueError):
                        stream.flush()
                self._send(ChildReply(outcome=outcome))
            registry.run_stop_hooks(self._loop.run)

    def _run(self, registry: Registry, request: ChildRequest, setup: Setup) -> Outcome:
        job = request.job
        if (task := registry.tasks.get(job.task)) is None:
            return failure(
                Reason.CRASHED,
                f"a child process does not find task {job.task!r}: define it at module level",
            )
        current = CurrentJob(
            id=request.id,
            task=job.task,
            queue=request.queue,
            attempt=request.number,
            max_retries=request.max_retries,
            meta=job.meta or {},
            tick=request.tick,
            _report=lambda progress: self._send(ChildReply(progress=progress)),
            _is_cancelled=lambda: False,  # A cancel kills this process.
        )
        execution = Execution(task, job, current, setup.max_result_size, request.headers)
        execution._wrappers = self._wrappers
        context = contextvars.Context()
        if task.is_async:
            return self._loop.run(run_async(execution, await_function, None), context=context)
        return context.run(run_plain, execution)

    def _send(self, reply: ChildReply) -> None:
        with self._sending:
            self._parent.sendall(encode(reply))


def main() -> None:
    (descriptor,) = die_with_parent()
    # systemd signals every process of a service, and the worker decides when a job stops.
    signal.signal(signal.SIGTERM, lambda *_: None)
    with socket.socket(fileno=int(descriptor)) as parent, asyncio.Runner() as loop:
        parent.set_inheritable(False)
        _Child(parent, loop).serve()


if __name__ == "__main__":
    main()
