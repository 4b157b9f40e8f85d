"""What a task's exception means for its job."""

import asyncio
import contextlib
import contextvars
import dataclasses
from datetime import timedelta

import pytest

from broker_sched import App, GiveUp, Retry, RetryLater, SoftTimeout
from broker_sched.tasks.execution import await_function, run_async, run_plain
from broker_sched.testing.attempts import Attempts


def outcome_of(function, wrappers=(), **retry):
    app = App()
    task = app.task(retry=Retry(**retry))(function)
    execution = Attempts(app).execution_of(task.prepare())
    execution._wrappers = wrappers
    if task._definition.is_async:
        return asyncio.run(run_async(execution, await_function, None))
    return contextvars.Context().run(run_plain, execution)


def raising(error):
    def task():
        raise error

    return task


def group(*errors):
    return ExceptionGroup("several", [ExceptionGroup("nested", errors)])


@pytest.mark.parametrize(
    ("error", "retry", "reason", "kind"),
    [
        (KeyError(), {"retry_on": LookupError}, "exception", "KeyError"),
        (OSError(), {"retry_on": [LookupError]}, "not_retryable", "OSError"),
        (
            KeyError(),
            {"retry_on": LookupError, "give_up_on": KeyError},
            "not_retryable",
            "KeyError",
        ),
        (GiveUp(), {"retry_on": Exception}, "not_retryable", "GiveUp"),
        (RetryLater(1), {"retry_on": OSError}, "exception", "RetryLater"),
        (RetryLater(1), {"give_up_on": Exception}, "exception", "RetryLater"),
        (SoftTimeout(), {"retry_on": OSError}, "timeout", "SoftTimeout"),
        (group(OSError(), KeyError()), {}, "exception", "ExceptionGroup"),
        (group(OSError(), KeyError()), {"give_up_on": KeyError}, "not_retryable", "KeyError"),
        (group(OSError(), OSError()), {"retry_on": OSError}, "exception", "ExceptionGroup"),
        (group(OSError(), KeyError()), {"retry_on": OSError}, "not_retryable", "KeyError"),
        (group(OSError()), {"retry_on": ExceptionGroup}, "exception", "ExceptionGroup"),
        (group(OSError()), {"give_up_on": ExceptionGroup}, "not_retryable", "ExceptionGroup"),
    ],
)
def test_whether_it_is_retried(error, retry, reason, kind):
    outcome = outcome_of(raising(error), **retry)
    assert (outcome.reason, outcome.error.type) == (reason, kind)


def test_a_groups_message_names_its_first_cause():
    assert outcome_of(raising(group(OSError("gone")))).error.message.endswith(": OSError: gone")


def test_giving_up_inside_a_task_group_is_final():
    async def charge():
        raise GiveUp("the card was refused")

    async def task():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(charge())
            tasks.create_task(asyncio.sleep(600))

    outcome = outcome_of(task)
    assert (outcome.reason, outcome.error.message) == ("not_retryable", "the card was refused")
    assert "in charge" in outcome.error.traceback


@pytest.mark.parametrize(
    ("error", "after", "spends"),
    [
        (RetryLater(timedelta(days=2)), 172_800, True),
        (RetryLater("5m", spend_retry=False), 300, False),
        (group(RetryLater(1, spend_retry=False), RetryLater(9, spend_retry=False)), 9, False),
        (group(RetryLater(1, spend_retry=False), OSError()), 1, True),
    ],
)
def test_the_wait_that_a_task_asks_for(error, after, spends):
    outcome = outcome_of(raising(error))
    assert (outcome.retry_after, outcome.spends_retry) == (after, spends)


def test_a_frozen_exception_is_reported_as_itself_through_a_plugin():
    @dataclasses.dataclass(frozen=True)
    class Declined(Exception):
        code: int

    @contextlib.contextmanager
    def wrapper(_):
        yield

    outcome = outcome_of(raising(Declined(7)), [wrapper, wrapper], give_up_on=Declined)
    assert (outcome.reason, outcome.error.type) == ("not_retryable", "Declined")


@pytest.mark.parametrize(
    ("job", "waits"),
    [
        ({"args": [1], "kwargs": {"new": 1}}, True),
        ({"args": [1, 2]}, True),
        ({"kwargs": {"numbr": 1}}, False),
        ({"args": ["one"]}, False),
        ({}, False),
    ],
)
def test_only_further_arguments_may_be_meant_for_a_newer_worker(job, waits):
    app = App()

    @app.task(name="t")
    def task(number: int): ...

    execution = Attempts(app).execution_of({"task": "t"} | job)
    outcome = contextvars.Context().run(run_plain, execution)
    assert (outcome.reason, outcome.needs_newer_worker) == ("invalid_arguments", waits)
