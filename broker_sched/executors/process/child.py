"""The program of a child process: load the app, then run one job after another."""

import asyncio
import contextlib
import contextvars
import select
import signal
import socket
import sys
import threading
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict

from broker_sched import forks, logs
from broker_sched.executors.process.frames import (
    CANCEL,
    ChildJob,
    ChildReply,
    ChildRequest,
    Setup,
    encode,
)
from broker_sched.hooks.loading import Plugins
from broker_sched.model.outcome import Outcome, describe, failure
from broker_sched.model.retry import SoftTimeout
from broker_sched.model.states import Reason
from broker_sched.processes import die_with_parent
from broker_sched.settings import Settings
from broker_sched.tasks import loading
from broker_sched.tasks.batches import BatchExecution
from broker_sched.tasks.context import CurrentJob, Stretch
from broker_sched.tasks.execution import Execution, await_function, run_async, run_plain
from broker_sched.tasks.registry import Registry

T = TypeVar("T")


class _Child:
    def __init__(self, parent: socket.socket, loop: asyncio.Runner) -> None:
        self._parent = parent
        self._loop = loop
        self._sending = threading.RLock()  # A signal's handler may log.
        self._current_id: str | None = None

    def serve(self) -> None:
        with self._parent.makefile("rb") as lines:
            setup = msgspec.json.decode(lines.readline(), type=Setup)
            sys.path[:], sys.argv[:] = setup.path, setup.argv
            try:
                registry = loading.load(setup.locator)._registry
                logs.configure(setup.log_level, setup.log_format)
                registry.run_start_hooks(self._loop.run)
                logs.enable_ours()
                logs.capture.attach()
                settings = Settings.model_construct(disabled_plugins=setup.disabled_plugins)
                plugins = Plugins(settings, registry.plugins).checked()
                registry.add_plugin_tasks(plugins.tasks())
                plugins.activate("worker")
                self._wrappers = plugins.functions("wrap_execution")
            except Exception as error:
                self.send(ChildReply(outcome=Outcome(reason=Reason.CRASHED, error=describe(error))))
                return
            self.send(ChildReply())
            for line in (line for line in lines if line != CANCEL):
                outcome = self._run(registry, msgspec.json.decode(line, type=ChildRequest), setup)
                # A later job's timeout kills this process, and would lose what is still buffered.
                for stream in (sys.stdout, sys.stderr):
                    with contextlib.suppress(OSError, ValueError):
                        stream.flush()
                self._current_id = None
                self.send(ChildReply(outcome=outcome))
            registry.run_stop_hooks(self._loop.run)

    def _run(self, registry: Registry, request: ChildRequest, setup: Setup) -> Outcome:
        name, self._current_id = request.jobs[0].job.task, request.jobs[0].id
        task = registry.tasks.get(name)
        if (
            task is None
            or request.is_batch != (task.batch is not None)
            or task.is_durable != (request.jobs[0].stretch is not None)
        ):
            return failure(
                Reason.CRASHED,
                f"a child process does not find task {name!r}: define it at module level",
            )
        members = [
            Execution(task, each.job, self._current(each), setup.max_result_size, each.headers)
            for each in request.jobs
        ]
        execution = BatchExecution(members) if request.is_batch else members[0]
        execution.job._report = members[0].job._report  # The worker passes it on to each job.
        execution._wrappers = self._wrappers
        if task.soft_timeout is not None:
            execution._wrappers = [*self._wrappers, _soft_timeout]
        execution._run_coroutine = lambda coroutine: self._await(
            coroutine, contextvars.copy_context()
        )
        context = contextvars.Context()
        if task.is_async:
            return self._await(run_async(execution, await_function, None), context)
        return context.run(run_plain, execution)

    def _await(self, coroutine: Coroutine[Any, Any, T], context: contextvars.Context) -> T:
        loop = self._loop.get_loop()
        task = loop.create_task(coroutine, context=context)
        ended: list[object] = []
        task.add_done_callback(ended.append)
        task.add_done_callback(lambda _: loop.stop())
        while not ended:  # With `task.done()`, that stop could be left over for the next job.
            # asyncio lets these out of any task, before the one that awaits it hears of them.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()
        return task.result()

    def _current(self, given: ChildJob) -> CurrentJob:
        first_id = self._current_id  # That of a batch's first job.
        return CurrentJob(
            id=given.id,
            task=given.job.task,
            queue=given.queue,
            attempt=given.number,
            max_retries=given.max_retries,
            meta=given.job.meta or {},
            tick=given.tick,
            shard=given.shard,
            _report=lambda progress: self._send_for(first_id, ChildReply(progress=progress)),
            _is_cancelled=lambda: False,  # A cancel kills this process.
            _count_wait=lambda change: self._send_for(first_id, ChildReply(waits=change)),
            _stretch=given.stretch and _ChildStretch(child=self, **asdict(given.stretch)),
            _log=lambda line: self._send_for(given.id, ChildReply(logged=line)),
        )

    def _send_for(self, job_id: str | None, reply: ChildReply) -> None:
        with self._sending:
            if job_id == self._current_id:  # A thread may outlive its job.
                self.send(reply)

    def has_unread_frame(self) -> bool:
        poll = select.poll()
        poll.register(self._parent, select.POLLIN)
        return bool(poll.poll(0))

    def send(self, reply: ChildReply) -> None:
        with self._sending:
            self._parent.sendall(encode(reply))


class _ChildStretch(Stretch, kw_only=True):
    child: _Child

    def note_claimed(self) -> None:
        self.child.send(ChildReply(has_claimed=True))

    def hears_cancel(self) -> bool:
        """While a job runs, the worker sends nothing but `CANCEL`."""
        return self.is_cancelled or self.child.has_unread_frame()


@contextlib.contextmanager
def _soft_timeout(execution: Execution) -> Iterator[None]:
    """Raises `SoftTimeout` in the task when its time is up. That interrupts a blocking call too."""
    seconds = execution._task.soft_timeout or 0

    def interrupt(*_: object) -> None:
        raise SoftTimeout(f"the job did not finish within its soft timeout of {seconds:g} s")

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def main() -> None:
    (descriptor,) = die_with_parent()
    # systemd signals every process of a service, and the worker decides when a job stops.
    signal.signal(signal.SIGTERM, lambda *_: None)
    forks.keep_back_handlers([signal.SIGTERM])
    with socket.socket(fileno=int(descriptor)) as parent, asyncio.Runner() as loop:
        parent.set_inheritable(False)
        _Child(parent, loop).serve()


if __name__ == "__main__":
    main()
