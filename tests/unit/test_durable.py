"""Durable functions as the test kit runs them, with no broker."""

import asyncio
import contextlib
import functools
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from pydantic import BaseModel

from broker_sched import (
    App,
    Batch,
    Cancelled,
    ConfigError,
    GiveUp,
    InvalidJob,
    Retry,
    RetryLater,
    SignalTimeout,
    Skip,
    SoftTimeout,
    StepFailed,
    Steps,
    Workflow,
    current_job,
)
from broker_sched.testing import durable as kit
from broker_sched.testing import run_job


class Receipt(BaseModel):
    cents: int


@pytest.fixture
def app():
    return App(url="amqp://localhost")


def run(app, function, *args, **script):
    return run_job(
        app, app.durable(name=f"f{len(app._registry.tasks)}")(function).prepare(*args), **script
    )


@pytest.mark.parametrize("playback", [False, True])
def test_a_step_runs_once_and_its_result_keeps_its_type(app, playback):
    calls, stretches = [], []

    def charge(cents) -> Receipt:
        calls.append(cents)
        return {"cents": cents}

    def pay(steps, count: int):
        stretches.append(1)
        receipts = [steps.run("charge", charge, cents) for cents in range(count)]
        steps.sleep("a week", timedelta(days=7))
        steps.sleep("past", datetime(2000, 1, 1, tzinfo=UTC))
        return sum(receipt.cents for receipt in receipts)

    assert run(app, pay, 3, playback=playback) == 3
    assert (calls, len(stretches)) == ([0, 1, 2], 5 if playback else 2)


def test_a_step_is_retried_by_its_own_policy_and_then_fails_the_same_on_each_playback(app):
    errors = iter([RetryLater(5, spend_retry=False), OSError("one"), OSError("two")])
    seen = []

    def fail():
        raise next(errors)

    def function(steps):
        try:
            steps.run("call", fail, retry=Retry(max_retries=1, delay=3600))
        except StepFailed as failed:
            seen.append((failed.step, failed.type, failed.message))
        steps.sleep("nap", 1)

    run(app, function)
    assert seen == [("call", "OSError", "two")] * 2


def test_a_wait_passes_except_exception_and_no_step_runs_on_its_way_out(app):
    done = []

    def function(steps):
        try:
            return steps.wait_for("answer")
        except Exception:
            return "swallowed"
        finally:
            steps.run("tidy", done.append, 1)

    assert run(app, function, signals={"answer": [42]}) == 42
    assert done == [1]


def test_signals_queue_by_name_and_a_wait_with_none_left_times_out(app):
    def function(steps, timeout):
        taken = [steps.wait_for(name) for name in "aba"]
        with pytest.raises(SignalTimeout):
            steps.wait_for("a", timeout=timeout)
        return taken

    signals = {"a": [1, 2], "b": [Receipt(cents=3)]}
    assert run(app, function, "3 days", signals=signals) == [1, {"cents": 3}, 2]
    with pytest.raises(AssertionError, match="waits for signal 'a' for ever"):
        run(app, function, None, signals=signals)


def test_gather_raises_the_first_failure_after_all_have_ended(app):
    ran = []

    @app.task
    def price(cents: int) -> Receipt:
        ran.append(cents)
        if cents < 0:
            raise ValueError(cents)
        return Receipt(cents=cents)

    def function(steps):
        children = [price.prepare(cents) for cents in (-1, 5, -2)]
        with pytest.raises(StepFailed, match="ValueError: -1"):
            steps.gather("all", children)
        failed, receipt, _ = steps.gather("all", children, return_exceptions=True)
        return [failed.message, receipt.cents, steps.gather("none", [])]

    assert run(app, function) == ["-1", 5, []]
    assert ran == [-1, 5, -2] * 2


def test_steps_and_children_can_be_replaced(app):
    def function(steps):
        with pytest.raises(StepFailed, match="OSError"):
            steps.run("a", print)
        flow = Workflow("w")
        flow.step("only", "anything")
        return [steps.run("b", print, 2), steps.call("c", flow), steps.call("d", {"task": "t"})]

    replaced = {"a": OSError(), "b": lambda number: number * 2, "c": {"only": 1}, "d": "done"}
    assert run(app, function, steps=replaced) == [4, {"only": 1}, "done"]


def test_an_exceptions_class_as_a_stand_in_is_raised(app):
    def function(steps):
        with pytest.raises(StepFailed) as step:
            steps.run("a", print, 1)
        with pytest.raises(StepFailed) as child:
            steps.call("b", {"task": "t"})
        return [step.value.type, child.value.type]

    assert run(app, function, steps={"a": OSError, "b": KeyError}) == ["OSError", "KeyError"]


def test_a_cancel_is_raised_once_and_at_the_same_place_on_each_playback(app):
    begun = []

    def function(steps):
        steps.run("first", int)
        try:
            steps.wait_for("approval")
        except Cancelled:
            steps.sleep("pause", 60)
            steps.run("undo", int)
        return "ignored"

    with pytest.raises(Cancelled):
        run(app, function, cancel_at="approval", on_step=begun.append, playback=True)
    assert begun == ["first", "pause", "undo"]


@pytest.mark.parametrize("group", [asyncio.gather, "task group"])
def test_steps_run_side_by_side_with_waits(app, group):
    done = []

    async def work(label):
        await asyncio.sleep(0.01)
        done.append(label)

    async def function(steps):
        async def chain():
            for label in "ab":
                await steps.run(label, work, label)

        if group is asyncio.gather:
            return (await asyncio.gather(steps.wait_for("go"), chain()))[0]
        async with asyncio.TaskGroup() as tasks:
            answer = tasks.create_task(steps.wait_for("go"))
            tasks.create_task(chain())
        return answer.result()

    assert run(app, function, signals={"go": [1]}) == 1
    assert done == ["a", "b"]


def test_threads_run_steps_side_by_side(app):
    def function(steps):
        with ThreadPoolExecutor(4) as pool:
            squares = list(pool.map(lambda n: steps.run(f"square {n}", pow, n, 2), range(8)))
        steps.sleep("nap", 1)
        return squares

    assert run(app, function) == [n * n for n in range(8)]


def test_a_step_that_a_deploy_has_added_leaves_the_cancel_to_the_wait(app, monkeypatch):
    log = []

    def function(steps):
        if log:
            steps.run("audit", log.append, "audit")
        try:
            steps.wait_for("shipped")
        except Cancelled:
            steps.run("refund", log.append, "refund")
            raise

    def cancel_and_deploy(rehearsal, ending):
        log.append("deploy")
        monkeypatch.setattr(kit, "Grant", functools.partial(kit.Grant, is_cancelled=True))
        return iter(())

    monkeypatch.setattr(kit.Rehearsal, "_end_waits", cancel_and_deploy)
    with pytest.raises(Cancelled):
        run(app, function)
    assert log == ["deploy", "audit", "refund"]


def test_a_wait_lets_the_steps_of_other_threads_finish(app):
    done, has_begun = [], threading.Event()

    def work(label):
        has_begun.set()
        time.sleep(0.1)
        done.append(label)

    def function(steps):
        chain = pool.submit(lambda: [steps.run(label, work, label) for label in "ab"])
        has_begun.wait()
        steps.sleep("nap", 1)
        assert done == ["a", "b"]
        chain.result()

    with ThreadPoolExecutor(1) as pool:
        run(app, function)


def test_a_step_that_the_function_has_interrupted_is_interrupted_on_each_playback(app):
    begun = []

    async def hang(label):
        begun.append(label)
        await asyncio.sleep(600 if begun.count(label) == 1 else 0)

    async def fail():
        while "beside" not in begun:
            await asyncio.sleep(0)
        raise GiveUp

    async def function(steps):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                await steps.run("slow", hang, "slow")
        with pytest.raises(ExceptionGroup):  # noqa: PT012
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(steps.run("beside", hang, "beside"))
                tasks.create_task(steps.run("fails", fail))
        await steps.sleep("nap", 1)

    run(app, function)
    assert begun == ["slow", "beside"]


def test_a_failure_is_played_back_after_what_other_tasks_had_done_by_then(app):
    seen = []

    async def decline():
        while not seen:
            await asyncio.sleep(0)
        raise GiveUp

    async def function(steps):
        booked = []

        async def trip():
            booked.extend(await asyncio.gather(steps.run("a", str, "a"), steps.run("b", str, "b")))
            seen.append(list(booked))

        with pytest.raises(ExceptionGroup):  # noqa: PT012
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(steps.run("pay", decline))
                tasks.create_task(trip())
        await steps.sleep("nap", 1)
        return booked

    assert run(app, function) == ["a", "b"]


def test_a_branch_that_caught_a_failure_is_played_back_before_a_later_failure(app):
    seen = []

    async def decline(after):
        while len(seen) < after:
            await asyncio.sleep(0)
        raise GiveUp

    async def function(steps):
        booked = []

        async def trip():
            with contextlib.suppress(StepFailed):
                await steps.run("first choice", decline, 0)
            booked.extend(await asyncio.gather(steps.run("second choice", str, "b")))
            seen.append(1)

        with pytest.raises(ExceptionGroup):  # noqa: PT012
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(steps.run("pay", decline, 1))
                tasks.create_task(trip())
        await steps.sleep("nap", 1)
        return booked

    assert run(app, function) == ["b"]


def test_two_steps_that_failed_at_once_both_fail_on_playback(app):
    counts = []

    async def decline():
        raise GiveUp

    async def function(steps):
        with pytest.raises(ExceptionGroup) as group:  # noqa: PT012
            async with asyncio.TaskGroup() as tasks:
                for name in "ab":
                    tasks.create_task(steps.run(name, decline))
        counts.append(len(group.value.exceptions))
        await steps.sleep("nap", 1)

    run(app, function)
    assert counts == [2, 2]


def test_a_cancel_stops_the_step_after_a_wait_that_has_just_ended(app, monkeypatch):
    ship, end_waits = mock.Mock(), kit.Rehearsal._end_waits

    async def function(steps):
        async def branch():
            await steps.wait_for("go")
            await steps.run("ship", ship)

        await asyncio.gather(branch(), steps.wait_for("other"))

    def signal_and_cancel(rehearsal, ending):
        monkeypatch.setattr(kit, "Grant", functools.partial(kit.Grant, is_cancelled=True))
        return end_waits(rehearsal, ending)

    monkeypatch.setattr(kit.Rehearsal, "_end_waits", signal_and_cancel)
    with pytest.raises(Cancelled):
        run(app, function, signals={"go": [1]})
    assert not ship.called


def test_of_two_failures_the_earlier_is_played_back_first(app):
    seen = []

    async def fail(after):
        while len(seen) < after:
            await asyncio.sleep(0)
        raise GiveUp

    async def function(steps):
        with pytest.raises(StepFailed) as failed:
            await asyncio.gather(steps.run("late", fail, 1), steps.run("early", fail, 0))
        seen.append(failed.value.step)
        await steps.sleep("nap", 1)

    run(app, function)
    assert seen == ["early", "early"]


def test_a_timeout_that_lands_as_a_step_is_saved_is_played_back_too(app):
    ways = []

    async def function(steps):
        async def quick():
            deadline.reschedule(0)

        try:
            async with asyncio.timeout(0.05 if ways else None) as deadline:
                await steps.run("quick", quick)
            ways.append("result")
        except TimeoutError:
            ways.append("timeout")
        await steps.sleep("nap", 1)

    run(app, function)
    assert ways == ["timeout", "timeout"]


def test_a_playback_waits_out_a_timeout_around_several_steps(app, monkeypatch):
    monkeypatch.setattr("broker_sched.durable.playback._STALL_MARGIN", 0.1)

    async def function(steps):
        await steps.run("before", asyncio.sleep, 0.1)
        with pytest.raises(TimeoutError):  # noqa: PT012
            async with asyncio.timeout(0.8):
                await steps.run("most of it", asyncio.sleep, 0.5)
                await steps.run("the rest", asyncio.sleep, 600)
        await steps.sleep("nap", 1)
        return "done"

    assert run(app, function) == "done"


def test_a_skip_and_a_soft_timeout_in_a_step_are_in_the_journal(app):
    slow = mock.Mock(side_effect=[SoftTimeout(), "shipped"])
    needless = mock.Mock(side_effect=[Skip("sent before"), "sent"])

    def function(steps):
        with pytest.raises(Skip, match="sent before"):
            steps.run("mail", needless)
        with contextlib.suppress(Exception):
            return steps.run("ship", slow)

    assert run(app, function) == "shipped"


@pytest.mark.parametrize("is_async", [False, True])
def test_a_generator_runs_to_its_end_within_its_step(app, is_async):
    page = mock.Mock(side_effect=[OSError(), 1, 2])

    def pages():
        yield page()

    async def more_pages():
        yield page()

    def function(steps):
        return steps.run("a", pages) + steps.run("b", more_pages)

    async def async_function(steps):
        return await steps.run("a", pages) + await steps.run("b", more_pages)

    assert run(app, async_function if is_async else function) == [1, 2]


def test_the_kit_leaves_an_iterator_to_its_step(app):
    assert run(app, lambda steps: steps.run("sum", sum, iter([1, 2]))) == 3


def test_the_kit_plays_back_steps_that_run_side_by_side(app):
    async def function(steps):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(steps.run(f"{n}", asyncio.sleep, n / 50, n)) for n in (0, 1)]
        return [task.result() for task in tasks]

    assert run(app, function, playback=True) == [0, 1]


def test_a_branch_goes_on_after_its_timeout_while_another_waits(app):
    sent = []

    async def function(steps):
        async def remind():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.05):
                    await steps.run("look up", asyncio.sleep, 600)
            await steps.sleep("pause", 60)
            await steps.run("mail", sent.append, "reminder")

        await asyncio.gather(remind(), steps.wait_for("approval", timeout="3d"))

    with pytest.raises(SignalTimeout):
        run(app, function)
    assert sent == ["reminder"]


def test_a_cancel_reaches_the_waits_that_began_beside_the_step_that_gets_it(app):
    ran, ends = [], []
    note = app.task(name="note")(lambda text: ran.append(text))

    async def function(steps):
        async def work():
            await steps.run("first", asyncio.sleep, 0.05)
            await steps.run("second", int)

        branches = steps.wait_for("approval"), steps.call("ship", note.prepare("ship")), work()
        ends[:] = await asyncio.gather(*branches, return_exceptions=True)
        await steps.call("refund", note.prepare("refund"))

    with pytest.raises(Cancelled):
        run(app, function, cancel_at="second")
    assert ([type(end) for end in ends], ran) == ([Cancelled] * 3, ["refund"])


def test_each_step_beside_a_cancel_hears_of_it_and_keeps_no_partial_result(app):
    begun, ends = [], []

    async def export(label):
        begun.append(label)
        async with asyncio.timeout(30):
            while not current_job().cancelled:
                await asyncio.sleep(0.001)
        return "half of it"

    async def function(steps):
        branches = [steps.run(label, export, label) for label in "abc"]
        ends[:] = await asyncio.gather(*branches, return_exceptions=True)
        await steps.sleep("pause", 60)
        ends.append(await steps.run("undo", lambda: current_job().cancelled))

    with pytest.raises(Cancelled):
        run(app, function, cancel_at="c")
    assert (begun, [*map(type, ends[:3]), ends[3]]) == (["a", "b"], [Cancelled] * 3 + [False])


def test_the_kit_takes_mocks_and_notices_misspelt_names(app):
    def function(steps):
        return steps.run("charge", mock.Mock(return_value=3))

    assert run(app, function, steps={"refund": 0}) == 3
    with pytest.raises(AssertionError, match="the step that ran is 'charge'"):
        run(app, function, steps={"chrage": 0})
    with pytest.raises(AssertionError, match="never came to 'hold'"):
        run(app, function, cancel_at="hold")


def test_starting_over_gives_new_arguments_and_room_for_new_steps(app, monkeypatch):
    monkeypatch.setattr("broker_sched.durable.playback.MOST_ENTRIES", 5)

    def function(steps, left: int, starts_over: bool):
        while left:
            left = steps.run("down", lambda n: n - 1, left)
            if starts_over and left % 3 == 0:
                steps.start_over(left, True)
        return "done"

    assert run(app, function, 20, True) == "done"
    with pytest.raises(InvalidJob, match=r"over its limit.*start_over"):
        run(app, function, 20, False)


def test_a_playback_exposes_code_that_is_not_repeatable(app):
    numbers = itertools.count()
    with pytest.raises(AssertionError, match="step 'a' got other arguments"):
        run(app, lambda steps: steps.run("a", str, time.time_ns()), playback=True)
    with pytest.raises(AssertionError, match="did not come to step '0' again"):
        run(
            app,
            lambda steps: steps.run(str(next(numbers)), int),
            playback=True,
        )


async def forgetful(steps):
    steps.sleep("a", 1)


async def twice(steps):
    await asyncio.gather(*(steps.run("same", asyncio.sleep, 0.01) for _ in range(2)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda steps: steps.run(int, 1), "takes a name, a function"),
        (lambda steps: steps.run("", int), "needs a name"),
        (lambda steps: steps.run("a", int, retry=3), "retry is like Retry"),
        (lambda steps: steps.run("a", lambda: steps.run("b", int)), "uses steps itself"),
        (lambda steps: steps.run("a", object), "the result does not fit"),
        (lambda steps: steps.sleep("a", datetime(2040, 1, 1)), "no time zone"),  # noqa: DTZ001
        (lambda steps: steps.sleep("a", float("nan")), "a wait is seconds"),
        (lambda steps: steps.sleep("a", "soon"), "a duration is seconds"),
        (lambda steps: steps.call("a", {"task": "t", "key": "k"}), "takes no key"),
        (lambda steps: steps.call("a", print), "expected a task name"),
        (lambda steps: steps.start_over(1), "too many positional"),
        (forgetful, "never awaited 'a'"),
        (twice, "need distinct names"),
    ],
)
def test_misuse_fails_the_job_at_once_and_says_why(app, function, message):
    with pytest.raises(GiveUp, match=message):
        run(app, function)


def no_steps(order: int):
    pass


async def wrong_steps(steps: Steps):
    pass


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda: None, {}, "takes its steps first"),
        (no_steps, {}, "takes its steps first"),
        (wrong_steps, {}, "async def f.steps: AsyncSteps"),
        (lambda steps, items: None, {"batch": Batch(2)}, "takes no batch"),
        (lambda steps: None, {"executor": "http"}, "runs on the executor"),
        (lambda steps: (yield), {}, "cannot be a generator"),
    ],
)
def test_what_cannot_be_durable_is_refused(app, function, options, message):
    with pytest.raises(ConfigError, match=message):
        app.durable(name="f", **options)(function)


def test_a_step_stands_for_a_field_of_its_result():
    flow = Workflow("w", resumable=False)
    order = flow.step("order", "load")
    flow.step("pack", "pack", order["items"][0]).for_each(order["boxes"])
    data = flow.to_dict()
    assert data["resumable"] is False
    assert data["steps"]["pack"]["args"] == [{"$field": ["order", "items", 0]}]
    assert data["steps"]["pack"]["for_each"] == {"$field": ["order", "boxes"]}
    with pytest.raises(TypeError, match="not iterable"):
        list(order)
