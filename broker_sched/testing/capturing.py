"""Takes what clients send at the last step before the broker, and keeps it for assertions."""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self
from unittest import mock

from broker_sched.client.lending import LendingSession
from broker_sched.client.session import ClientSession
from broker_sched.client.submitting import JobMessage, make_job
from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob, RequestFailed, nearest
from broker_sched.model.job import DEFAULT_QUEUE, Job, read_job
from broker_sched.model.outcome import clip
from broker_sched.model.priority import Priority
from broker_sched.model.times import read_time
from broker_sched.protocol.message import Message
from broker_sched.settings import LARGEST_SIZE
from broker_sched.task import Task
from broker_sched.tasks.signature import untyped
from broker_sched.tasks.values import ANY
from broker_sched.transactional import inserting

_MOST_SHOWN = 20
_LONGEST_LINE = 500
_DEFAULTS = {"queue": DEFAULT_QUEUE, "priority": int(Priority.MEDIUM)}

_Task = Task[..., Any, Any] | str


class Capture:
    """Inside its `with`, no app or client of this process sends anything to a broker."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.runs: list[dict[str, Any]] = []
        """Each is a workflow as JSON data, with the run's `id` and `params`."""
        self.cancels: list[dict[str, str]] = []
        """Each has an `id`, or a `task` and a `key`."""
        self.broadcasts: list[Job] = []
        self.signals: list[dict[str, Any]] = []
        """Each has an `id`, a `name`, a `payload` and a `signal_id`."""
        self._patches = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._patches.enter_context(
            mock.patch.multiple(
                ClientSession, submit=self._submit, request=self._request, cancel=self._cancel
            )
        )
        self._patches.enter_context(
            mock.patch.multiple(LendingSession, submit=self._submit, begin_submit=lambda *_: None)
        )
        self._patches.enter_context(
            mock.patch.multiple(inserting, insert=self._insert, insert_async=self._insert_async)
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._patches.close()

    def assert_submitted(
        self, task: _Task, arguments: Mapping[str, Any] = {}, /, **fields: Any
    ) -> Job:
        """Returns the one job that has these arguments, by name, and these fields."""
        __tracebackhide__ = True
        return self._expect(1, task, arguments, fields)[0]

    def assert_not_submitted(
        self, task: _Task, arguments: Mapping[str, Any] = {}, /, **fields: Any
    ) -> None:
        __tracebackhide__ = True
        self._expect(0, task, arguments, fields)

    def _expect(
        self, count: int, task: _Task, arguments: Mapping[str, Any], fields: dict[str, Any]
    ) -> list[Job]:
        __tracebackhide__ = True
        name = task if isinstance(task, str) else task.name
        sent = self.jobs + self.broadcasts
        found = list(filter(_matcher(task, name, arguments, fields), sent))
        if len(found) == count:
            return found
        wanted = ", ".join(f"{k}={v!r}" for k, v in (*arguments.items(), *fields.items()))
        matching = set(map(id, found))
        closest = sorted(sent, key=lambda job: (id(job) not in matching, job.task != name))
        lines = [
            f"expected {'one' if count else 'no'} job of {name!r}"
            f"{wanted and ' with ' + wanted}, but found {len(found)}",
            "Submitted:" if closest else "No job was submitted.",
            *map(_line, closest[:_MOST_SHOWN]),
        ]
        if closest[_MOST_SHOWN:]:
            lines.append(f"  and {len(closest) - _MOST_SHOWN:,} more")
        raise AssertionError("\n".join(lines))

    async def _submit(self, messages: Sequence[JobMessage]) -> None:
        self.jobs.extend(read_job(message.body, LARGEST_SIZE) for _, message in messages)

    def _insert(self, connection: object, message: Message) -> None:
        inserting.refuse_engine(connection)
        self.jobs.append(read_job(message.body, LARGEST_SIZE))

    async def _insert_async(self, connection: object, message: Message) -> None:
        self._insert(connection, message)

    async def _cancel(self, op: str, **pick: str) -> str:
        self.cancels.append(pick)
        return "pending"

    async def _request(self, op: str, params: Any, *_: object, **__: object) -> Any:
        if op == "jobs.broadcast" and isinstance(params, bytes):
            self.broadcasts.append(job := read_job(params, LARGEST_SIZE))
            return SimpleNamespace(id=job.id)
        if op == "jobs.signal":
            self.signals.append(ANY.to_data(params))
            return {"id": params.get("id"), "is_repeat": False}
        if op != "runs.submit" or not isinstance(params, bytes):
            raise RequestFailed(
                f"no server can answer {op} while jobs are captured: run one with run_job, "
                "or use the fixture sched_start"
            )
        self.runs.append(run := codec.decode(params))
        return SimpleNamespace(id=run["id"])


def _matcher(
    task: _Task, name: str, arguments: Mapping[str, Any], fields: dict[str, Any]
) -> Callable[[Job], bool]:
    """Refuses a misspelt name, which would let `assert_not_submitted` pass for ever."""
    if not hasattr(arguments, "items"):
        raise InvalidJob(
            "give the task's arguments by name in a dict, as in {'order': 17}, "
            f"not as {type(arguments).__name__}"
        )
    signature = untyped(name) if isinstance(task, str) else task._definition.signature
    values = {
        parameter: signature.data_for(parameter, value) for parameter, value in arguments.items()
    }
    for field in fields.keys() - set(Job.__struct_fields__):
        hint = nearest(field, Job.__struct_fields__)
        raise InvalidJob(f"a job has no field {field!r} (arguments go in a dict){hint}")
    model = make_job(name, fields, LARGEST_SIZE)
    return lambda job: (
        job.task == name
        and all(_field(job, field) == _field(model, field) for field in fields)
        and all(
            signature.is_same(p, signature.value_of(p, job.args, job.kwargs), v)
            for p, v in values.items()
        )
    )


def _field(job: Job, name: str) -> Any:
    value = getattr(job, name)
    if value is not None and name in ("run_at", "expires_at"):
        return read_time(value, name)  # One instant has a spelling for each zone.
    return _DEFAULTS.get(name) if value is None else value


def _line(job: Job) -> str:
    fields = {name: value for name, value in job.to_dict().items() if name not in ("task", "id")}
    return f"  {job.task} {clip(json.dumps(fields, ensure_ascii=False), _LONGEST_LINE)}"
