"""Batch functions: how they are defined, what their results mean, and when a batch starts."""

import contextvars
import json
import math
from collections.abc import Sequence
from datetime import date, timedelta
from types import SimpleNamespace

import pytest

from broker_sched import App, Batch, ConfigError, GiveUp, InvalidJob, RetryLater, Skip, current_job
from broker_sched.model.batch import outcome_of_each
from broker_sched.model.outcome import Outcome
from broker_sched.tasks.batches import BatchExecution
from broker_sched.tasks.execution import run_plain
from broker_sched.testing import run_job
from broker_sched.testing.attempts import Attempts
from broker_sched.worker.consume.batch_room import BatchRoom
from broker_sched.worker.delivery import Delivery
from broker_sched.worker.execute.slots import Slots

TEN = Batch(size=10)


@pytest.fixture
def app():
    return App(url="amqp://localhost")


def call(app, function, *metas):
    """The outcomes of one call, with a job for each `meta`."""
    task, attempts = app.task(batch=TEN)(function), Attempts(app)
    jobs = [task.options(meta=meta).prepare(n) for n, meta in enumerate(metas)]
    execution = BatchExecution([attempts.execution_of(job).members[0] for job in jobs])
    return outcome_of_each(contextvars.Context().run(run_plain, execution), len(jobs))


def test_a_job_has_the_types_of_one_item_and_one_result(app):
    @app.task(batch=Batch(10, timedelta(seconds=1)))
    def next_days(days: Sequence[date], step: int = 1) -> list[date | ValueError]:
        return [day + timedelta(step) if day.year > 1999 else ValueError("old") for day in days]

    assert run_job(app, next_days.prepare(date(2030, 1, 1))) == date(2030, 1, 2)
    assert next_days([date(2030, 1, 1)]) == [date(2030, 1, 2)]
    with pytest.raises(ValueError, match="old"):
        run_job(app, next_days.prepare(date(1900, 1, 1)))
    for arguments in [([date(2030, 1, 1)],), (), (date(2030, 1, 1), 2)]:
        with pytest.raises(InvalidJob, match="do not fit"):
            next_days.prepare(*arguments)


def two_lists(a: list[int], b: list[int]): ...
def no_list(a: int): ...
def one_result(a: list[int]) -> int: ...


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (two_lists, {}, "takes one list"),
        (lambda: None, {}, "takes one list"),
        (no_list, {}, "hint of 'a'.*takes a list"),
        (one_result, {}, "hint of 'return'.*returns a list or None"),
        (lambda a: None, {"batch": 10}, "like Batch"),
        (lambda a: None, {"fair_by": "a"}, "not both"),
    ],
)
def test_a_function_that_cannot_be_batched_is_refused(app, function, options, message):
    with pytest.raises(ConfigError, match=message):
        app.task(**{"batch": TEN} | options)(function).prepare(1)


@pytest.mark.parametrize("arguments", [(0,), (1001,), (True,), (5, -1), (5, "soon"), (5, None)])
def test_a_size_or_wait_out_of_range_is_refused(arguments):
    with pytest.raises(ConfigError, match="a batch's"):
        Batch(*arguments)


@pytest.mark.parametrize(("returned", "words"), [([1], "returned 1 results"), ("ab", "a str")])
def test_the_wrong_number_of_results_fails_every_job_with_the_cause(app, returned, words):
    outcomes = call(app, lambda items: returned, {}, {})
    assert [outcome.reason for outcome in outcomes] == ["invalid_result"] * 2
    assert "got 2 items and" in outcomes[1].error.message
    assert words in outcomes[1].error.message


def test_a_request_to_wait_is_for_all_jobs_and_blames_none(app):
    def busy(items):
        raise RetryLater(30)

    assert [(o.retry_after, o.is_shared) for o in call(app, busy, {}, {})] == [(30, False)] * 2


@pytest.mark.parametrize("error", [GiveUp("bad"), Skip("done before")])
def test_a_verdict_that_is_raised_holds_only_for_a_job_by_itself(app, error):
    def judge(items):
        raise error

    together = call(app, judge, {}, {})
    assert [(o.reason, o.spends_retry) for o in together] == [("exception", False)] * 2
    assert call(App(), judge, {})[0].reason in ("not_retryable", "not_needed")


def test_the_call_has_only_the_meta_that_all_jobs_share(app):
    metas = {"tenant": 1, "zone": "eu"}, {"tenant": 2, "zone": "eu"}
    outcomes = call(app, lambda items: [current_job().meta, current_job().batch[1].meta], *metas)
    assert [json.loads(bytes(each.result)) for each in outcomes] == [{"zone": "eu"}, metas[1]]


def held(batch_size=0, *, priority=4, size=10, task="t", ripe_at=math.inf):
    delivery = Delivery.__new__(Delivery)
    vars(delivery).update(
        batch_size=batch_size,
        properties=SimpleNamespace(priority=priority),
        body=b"x" * size,
        task_name=task,
        queue="default",
        runner=None,
        picked_at=0,
        waiting_since=ripe_at,
    )
    return delivery


def started(deliveries, max_starts=None):
    """How many jobs each turn of one slot takes, or None for a plain job."""
    slots, counts = Slots(1, lambda: None), []
    slots.max_starts = max_starts
    for delivery in deliveries:
        slots.add(delivery)
    work = slots._take_next()
    while work:
        counts.append(None if isinstance(work, Delivery) else len(work.members))
        work = slots.finish(work, Outcome())
    return counts


def test_a_batch_starts_when_it_is_full_or_ripe_and_by_its_priority():
    assert started([held(3) for _ in range(7)]) == [3, 3]
    assert started([held(3), held(3, ripe_at=0), held(3, task="other")]) == [2]
    assert started([held(), held(2), held(2, priority=9), held(priority=5)]) == [2, None, None]
    assert started([held(100, size=2**20) for _ in range(20)]) == [16]
    assert started([held(3) for _ in range(7)], max_starts=4) == [3, 1]


def test_the_room_for_batches_grows_with_their_use_and_is_forgotten():
    room = BatchRoom()

    def wanted(count, now, usable_slots=4):
        rooms = room.by_queue([held(100) for _ in range(count)], [], usable_slots, now)
        return rooms["default"].wanted if rooms else 0

    assert [wanted(1, 0), wanted(60, 0), wanted(200, 0), wanted(0, 1)] == [4, 128, 396, 396]
    assert [wanted(0, 1, usable_slots=0), wanted(0, 5)] == [0, 0]


def test_the_kit_runs_several_jobs_in_one_call(app):
    @app.task(batch=TEN)
    def halve(numbers: list[int]) -> list[int | Exception]:
        assert len(current_job().batch) == 2
        return [ValueError("odd") if number % 2 else number // 2 for number in numbers]

    unfit = {"task": halve.name, "args": ["x"]}
    refused, odd, half = run_job(app, [unfit, halve.prepare(1), halve.prepare(4)])
    assert (type(refused), type(odd), half) == (InvalidJob, ValueError, 2)
    with pytest.raises(InvalidJob, match="one batch function"):
        run_job(app, [app.task(name="plain")(lambda: None).prepare()])
