"""Whatever Python calls a function can be a task, or gets an error that says what to write."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import inspect
import pickle
import sqlite3
import sys
from collections.abc import AsyncIterator, Awaitable, Iterator
from datetime import date

import pytest

from broker_sched import App, ConfigError, InvalidJob, Limit, Workflow, current_job
from broker_sched.hooks import hookimpl
from broker_sched.testing import run_job

DAY = date(2027, 3, 1)


def by_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, db="db", **kwargs)

    return wrapper


def in_front(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("db", *args, **kwargs)

    return wrapper


def spelt_out(function):
    @functools.wraps(function)
    def wrapper(day):
        return function("db", day)

    return wrapper


def passing(function):
    @functools.wraps(function)
    def wrapper(*args, twice=False, **kwargs):
        return function(*args, **kwargs) * 2 if twice else function(*args, **kwargs)

    return wrapper


def with_own_loop(function):
    return functools.wraps(function)(lambda *args, **kw: asyncio.run(function(*args, **kw)))


def last(day: date, db):
    return day.month


def last_hinted(day: date, db: sqlite3.Connection):
    return day.month


def last_unresolved(day: "date", *, db: "Session"):  # noqa: F821
    return day.month


def first(db, day: date):
    return day.month


def first_hinted(db: sqlite3.Connection, day: date):
    return day.month


def optional(day: date, db: sqlite3.Connection | None = None):
    return day.month


async def coroutine(day: date) -> int:
    await asyncio.sleep(0)
    assert current_job().attempt == 1
    return day.month


def returns_coroutine(day: date) -> Awaitable[int]:
    return coroutine(day)


class Counter:
    options = submit = "its own"

    def __call__(self, day: "date") -> int:
        return day.month

    def method(self, day: date):
        return day.month

    @classmethod
    def of_class(cls, day: date):
        return day.month


class AsyncCounter:
    async def __call__(self, day: date):
        return day.month


CALLABLES = {
    "supplied by keyword": by_keyword(last),
    "supplied, with a hint": by_keyword(last_hinted),
    "supplied, with a hint for type checkers": by_keyword(last_unresolved),
    "supplied in front": in_front(first),
    "supplied in front, with a hint": in_front(first_hinted),
    "a wrapper with its own parameters": spelt_out(first_hinted),
    "two decorators": passing(in_front(first)),
    "an optional parameter that cannot travel": optional,
    "partial": functools.partial(first_hinted, "db"),
    "partial by keyword": functools.partial(last_hinted, db="db"),
    "partial of an async def": functools.partial(coroutine),
    "object": Counter(),
    "async object": AsyncCounter(),
    "method": Counter().method,
    "class method": Counter.of_class,
    "static method": staticmethod(optional),
    "cached": functools.cache(optional),
    "an async def behind a plain wrapper": passing(coroutine),
    "a wrapper with a loop of its own": with_own_loop(coroutine),
    "a def that returns a coroutine": returns_coroutine,
    "another app's task": App().task(optional),
}


@pytest.mark.parametrize("function", CALLABLES.values(), ids=CALLABLES)
def test_it_runs_and_gets_its_hinted_type(function):
    app = App()
    task = app.task(function)
    assert task.name.startswith(__name__)
    assert run_job(app, task.prepare(DAY)) == 3
    assert run_job(app, task.prepare(day=DAY)) == 3


def test_a_decorator_moves_no_argument_to_another_hint():
    app = App()

    @app.task
    @by_keyword
    def remind(user, day: date, db: str):
        return [user, day.month, db]

    @app.task
    @in_front
    def greet(db: str, user, day: date):
        return [user, day.month, db]

    def renaming(function):
        return functools.wraps(function)(lambda value: function(value))

    for task in (remind, greet):
        assert run_job(app, task.prepare(0, "2027-03-01")) == [0, 3, "db"]
    assert run_job(app, app.task(renaming(optional)).prepare(DAY)) == 3


def test_a_decorator_may_take_or_replace_an_argument():
    def takes(function):
        @functools.wraps(function)
        def wrapper(tenant, *args, **kwargs):
            return [tenant, kwargs.pop("region", None), function(*args, **kwargs)]

        return wrapper

    def replaces(function):
        @functools.wraps(function)
        def wrapper(self, month, *args):
            return function(self, date(2027, month, 1), *args)

        return wrapper

    class Calendar:
        @replaces
        def between(self, start: date, end: date):
            return (end - start).days

    app = App()
    assert run_job(app, app.task(takes(optional)).prepare(7, DAY, region="eu")) == [7, "eu", 3]
    assert run_job(app, app.task(Calendar().between).prepare(2, DAY)) == 28


def normalising(function):
    @functools.wraps(function)
    def wrapper(day, *args):
        return function(min(day, date.max), *args)

    return wrapper


def defaulting(function):
    @functools.wraps(function)
    def wrapper(when=None, *args):
        return function(when.replace(day=2) or DAY, *args)

    return wrapper


def naming(function):
    @functools.wraps(function)
    def wrapper(when, *args):
        return function(*args, day=when)

    return wrapper


def copying(function):
    @functools.wraps(function)
    def wrapper(when, *args):
        checked = when if when else DAY
        return function(checked, *args)

    return wrapper


def unpacking(function):
    @functools.wraps(function)
    def wrapper(*args):
        head, *args = args
        return function(head, *args)

    return wrapper


def test_what_a_wrapper_pops_and_passes_on_keeps_its_hint():
    def months(*days: date, **more: date):
        return [day.month for day in (*days, *more.values())]

    def popping(function):
        @functools.wraps(function)
        def wrapper(start, *args, **kwargs):
            end = kwargs.pop("end")
            return function(start, *args, end=end, **kwargs)

        return wrapper

    app = App()
    assert run_job(app, app.task(popping(months)).prepare(DAY, DAY, end=DAY)) == [3, 3, 3]


@pytest.mark.parametrize("decorator", [normalising, defaulting, naming, copying, unpacking])
def test_an_argument_that_a_decorator_only_adjusts_keeps_its_hint(decorator):
    app = App()
    assert run_job(app, app.task(decorator(optional)).prepare(DAY)) == 3


def test_a_wrapper_is_read_whatever_the_margin_of_its_strings():
    def with_query(function):
        @functools.wraps(function)
        def wrapper(*args):
            query = """
SELECT 1
"""
            return function(query, *args)

        return wrapper

    app = App()
    assert run_job(app, app.task(with_query(first)).prepare(DAY)) == 3


def test_a_limit_counts_by_the_argument_behind_a_supplied_one():
    @App().task(limits=[Limit("each", concurrency=1, per="customer")])
    @in_front
    def charge(db, customer: int, order: int = 0): ...

    one, other, third = (
        charge._definition.permits_for(charge.prepare(*args)) for args in [(7, 1), (7, 2), (8, 1)]
    )
    assert one == other != third


def test_a_wrapper_takes_options_of_its_own():
    app = App()
    task = app.task(passing(optional))
    assert run_job(app, task.prepare(DAY, twice=True)) == 6
    with pytest.raises(InvalidJob, match="did you mean 'twice'"):
        task.prepare(DAY, twise=True)


def test_an_argument_that_cannot_travel_is_refused_with_the_cause():
    with pytest.raises(InvalidJob, match=r"the hint of 'db'.*cannot travel"):
        App().task(optional).prepare(DAY, db=None)
    with pytest.raises(InvalidJob, match=r"too many positional arguments; the hint of 'db'"):
        App().task(passing(last_hinted)).prepare(DAY, "db")
    with pytest.raises(ConfigError, match=r"the hint of 'db'.*cannot travel"):
        App().task(last_hinted).prepare(DAY, "db")


def test_generators_are_run_to_their_end_and_raise_as_themselves():
    app = App()

    @app.task
    def days(count: int) -> Iterator[date]:
        yield from [DAY] * count
        yield date(2027, 13 if count > 1 else 12, 1)

    @app.task
    async def numbers() -> AsyncIterator[int]:
        yield 1

    assert run_job(app, days.prepare(1)) == [DAY, date(2027, 12, 1)]
    assert run_job(app, numbers.prepare()) == [1]
    with pytest.raises(ValueError, match=r"^month must be"):
        run_job(app, days.prepare(2))


def test_a_class_and_a_function_in_c_are_tasks():
    @dataclasses.dataclass
    class Report:
        day: date

    app = App()
    assert run_job(app, app.task(Report).prepare(DAY)) == {"day": "2027-03-01"}
    assert run_job(app, app.task(max).prepare(1, 2)) == 2


def test_a_method_in_its_class_is_told_what_to_write():
    app = App()

    class Mailer:
        @app.task
        def send(self, to): ...

    with pytest.raises(InvalidJob, match="register a bound method"):
        Mailer().send.prepare("a")
    with pytest.raises(ConfigError, match="bound method"):
        app.task(classmethod(last))


@App().task
def double(number: int) -> int:
    """Doubles it."""
    return 2 * number


def test_a_task_can_be_pickled_copied_and_inspected_like_its_function():
    assert pickle.loads(pickle.dumps(double)) is double is copy.deepcopy(double)
    urgent = pickle.loads(pickle.dumps(double.options(priority="high")))
    assert (urgent(2), urgent.prepare(2).priority, double.prepare(2).priority) == (4, 7, None)
    assert (str(inspect.signature(double)), double.__doc__) == (
        "(number: int) -> int",
        "Doubles it.",
    )
    if sys.version_info >= (3, 12):
        assert inspect.iscoroutinefunction(App().task(coroutine))


def test_a_hint_may_name_a_later_class_beside_a_limit():
    source = """
@app.task(limits=[Limit("each", concurrency=1, per="order")])
def ship(order: Order) -> int:
    return order.number

class Order(pydantic.BaseModel):
    number: int
"""
    lazily = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
    names = {"app": App(), "Limit": Limit, "__name__": __name__}
    exec(f"{lazily}import pydantic{source}", names)
    assert run_job(names["app"], names["ship"].prepare({"number": 7})) == 7


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: Workflow("a").step("s", Workflow("b")), "not a workflow. Add its steps"),
        (lambda: Workflow("a").step("s", double.prepare(1)), "Give the arguments after the task"),
        (lambda: Workflow("a").step("s", last), "@app.task first"),
        (lambda: Workflow("a").step("s", double).after(double), "steps or their names"),
        (lambda: App().submit_run(double), "expected a Workflow"),
        (lambda: Limit("a", concurrency=1, per=lambda day: day), "one parameter or path"),
        (lambda: Limit("a", concurrency=1, per=("a", "b")), "one parameter or path"),
        (lambda: App().task(limits="10/s")(last), "a limit is like"),
        (lambda: App().task(executor=Counter)(last), "executor is a name"),
        (lambda: App().task(timeout="soon")(last), "a duration is"),
        (lambda: App().task(soft_timeout=5)(coroutine), "for a plain `def`"),
        (lambda: App().task(soft_timeout=5, timeout=5)(last), "below timeout"),
        (lambda: App(include=[sys]), "blueprints and the names of modules"),
    ],
)
def test_a_mistake_is_told_what_to_write(mistake, advice):
    with pytest.raises((ConfigError, InvalidJob), match=advice):
        mistake()


@contextlib.asynccontextmanager
async def async_manager(*_):
    yield


class ReturnsAsyncManager:
    @hookimpl
    def wrap_execution(self, execution):
        return async_manager()


class IsAsyncManager:
    @hookimpl
    @contextlib.asynccontextmanager
    async def wrap_execution(self, execution):
        yield


@pytest.mark.parametrize("plugin", [ReturnsAsyncManager(), IsAsyncManager()])
def test_an_async_context_manager_from_a_plugin_is_told_what_to_write(plugin):
    app = App(plugins=[plugin])
    with pytest.raises(ConfigError, match=r"@contextlib\.contextmanager"):
        run_job(app, app.task(coroutine).prepare(DAY))
