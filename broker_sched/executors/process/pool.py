"""The executor that runs each job in a child process, which can be killed."""

import asyncio
import contextlib
import socket
import sys
import threading

import msgspec

from broker_sched import processes
from broker_sched.executors.process.frames import (
    CANCEL,
    ChildJob,
    ChildReply,
    ChildRequest,
    Setup,
    encode,
)
from broker_sched.hooks import Execution, WorkerInfo
from broker_sched.model.outcome import Outcome, failure
from broker_sched.model.states import Reason
from broker_sched.tasks.batches import BatchExecution
from broker_sched.tasks.context import CANCEL_POLL_SECONDS, Stretch

NOT_IMPORTABLE = (
    "a child process cannot import the app: assign it to a module-level variable in a file"
)
_STOP_TIMEOUT = 10
_read_reply = msgspec.json.Decoder(ChildReply).decode


class ProcessExecutor:
    """Children are spawned when needed and kept, so there is at most one for each slot."""

    async def start(self, worker: WorkerInfo) -> None:
        self._idle: list[_Child] = []
        self._setup: Setup | None = None
        settings = worker._settings
        if worker._locator is not None:
            self._setup = Setup(
                locator=worker._locator,
                path=[str(entry) for entry in sys.path],
                argv=sys.argv,
                max_result_size=settings.max_result_size,
                log_level=settings.log_level,
                log_format=settings.log_format,
                disabled_plugins=settings.disabled_plugins,
            )

    async def run(self, execution: Execution) -> Outcome:
        if self._setup is None:
            return failure(Reason.CRASHED, NOT_IMPORTABLE)
        child = self._take_idle()
        try:
            if child is None:
                with execution.untimed():
                    child = _Child()
                    if problem := await child.prepare(self._setup):
                        return problem
            outcome = await child.run(execution)
        except (ConnectionError, asyncio.IncompleteReadError):
            assert child is not None
            ending = processes.describe_exit(await child.wait(seconds=1))
            return failure(Reason.CRASHED, f"the job's process {ending}")
        finally:
            if child is not None and child.is_ready:
                self._idle.append(child)
            elif child is not None:
                child.kill()
        return outcome

    async def stop(self) -> None:
        await asyncio.gather(*(child.stop() for child in self._idle))

    def _take_idle(self) -> "_Child | None":
        while self._idle:
            if not (child := self._idle.pop()).ended.done():
                return child
            child.kill()
        return None


class _Child:
    """The worker's end of one child process."""

    def __init__(self) -> None:
        self.is_ready = False
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[int] = self._loop.create_future()
        self._writer: asyncio.StreamWriter | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = processes.spawn(
                "broker_sched.executors.process.child",
                str(theirs.fileno()),
                pass_fds=[theirs.fileno()],
            )
        threading.Thread(target=self._reap, name="broker-sched-reaper", daemon=True).start()

    async def prepare(self, setup: Setup) -> Outcome | None:
        """Has the child load the app. Returns what went wrong, if it could not."""
        # The child checks the size of each result, and one frame has those of a whole batch.
        self._reader, self._writer = await asyncio.open_connection(
            sock=self._socket, limit=sys.maxsize
        )
        self._writer.write(encode(setup))
        return (await self._receive()).outcome

    async def run(self, execution: Execution) -> Outcome:
        assert self._writer is not None
        self.is_ready = False
        job = execution.job
        members = execution.members if isinstance(execution, BatchExecution) else [execution]
        request = ChildRequest(list(map(_as_frame, members)), execution._task.batch is not None)
        self._writer.write(encode(request))
        with contextlib.ExitStack() as stack:
            while (reply := await self._receive()).outcome is None:
                if reply.progress is not None:
                    job._report(reply.progress)
                if reply.logged is not None and job._log is not None:
                    job._log(reply.logged)
                if reply.has_claimed and job._stretch is not None:
                    job._stretch.note_claimed()
                    stack.callback(asyncio.create_task(self._pass_cancel_on(job._stretch)).cancel)
                job._count_wait(reply.waits)
        self.is_ready = True
        return reply.outcome

    async def _pass_cancel_on(self, stretch: Stretch) -> None:
        assert self._writer is not None
        while not stretch.is_cancelled:
            await asyncio.sleep(CANCEL_POLL_SECONDS)
        self._writer.write(CANCEL)

    async def stop(self) -> None:
        """Closes the child's input, which makes it run the stop hooks and exit."""
        assert self._writer is not None
        self._writer.close()
        await self.wait(_STOP_TIMEOUT)

    async def wait(self, seconds: float) -> int:
        await asyncio.wait([self.ended], timeout=seconds)
        self.kill()
        return await asyncio.shield(self.ended)

    def kill(self) -> None:
        if not self.ended.done():
            processes.kill_group(self._process)
        (self._writer or self._socket).close()

    async def _receive(self) -> ChildReply:
        return _read_reply(await self._reader.readuntil())

    def _reap(self) -> None:
        code = self._process.wait()
        # A process that the child forked would hold the socket open, and hide the child's death.
        processes.kill_group(self._process)
        with contextlib.suppress(RuntimeError):  # The loop may have closed.
            self._loop.call_soon_threadsafe(self.ended.set_result, code)


def _as_frame(execution: Execution) -> ChildJob:
    job = execution.job
    return ChildJob(
        job=execution._job,
        id=job.id,
        queue=job.queue,
        number=job.attempt,
        max_retries=job.max_retries,
        tick=job.tick,
        shard=job.shard,
        headers=execution.headers,
        stretch=job._stretch,
    )
