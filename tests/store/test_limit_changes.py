"""Limits that an operator changes while jobs hold them and wait for them."""

from broker_sched import Limit
from broker_sched.engine import limit_changes
from broker_sched.engine.record import record
from broker_sched.model.limits import permits_of
from broker_sched.store.queries import job_status, limits
from broker_sched.store.rows import Report
from tests.support.store import at, ended, pending, taken


def submit(engine, limit, count, value=None):
    permits = permits_of(limit, value)
    engine.run(record, [pending(f"{limit.name}{value}-{n}", *permits) for n in range(count)])
    engine.continue_all()
    return taken(engine)


def change(engine, *args):
    engine.run(limit_changes.change, *args)
    engine.continue_all()
    return taken(engine)


def test_waiting_jobs_follow_a_raised_lowered_and_reset_concurrency(engine):
    running = submit(engine, Limit("api", concurrency=2), 10)
    running += change(engine, "api", Limit("api", concurrency=5))
    assert len(running) == 5
    assert not change(engine, "api", Limit("api", concurrency=1))
    engine.run(record, [ended(event) for event in running[:4]])
    assert not taken(engine)
    assert len(change(engine, "api", None)) == 1


def test_a_change_reaches_every_value_of_per_and_no_other_limit(engine):
    engine.budget = {"rows": 20}
    for value in range(60):
        submit(engine, Limit("api", concurrency=1, per="x"), 3, value)
    for name in ("API", "api2", "ap_"):
        submit(engine, Limit(name, concurrency=1), 3)
    started = change(engine, "api", Limit("api", concurrency=2))
    assert sorted(event.id for event in started) == sorted(f"api{n}-1" for n in range(60))


def test_permits_of_a_long_period_do_not_hold_up_a_faster_rate(engine):
    first = submit(engine, Limit("api", rate="3/d"), 10)
    engine.run(record, [Report("w", event) for event in first])
    assert not change(engine, "api", Limit("api", rate="2/5s"))
    assert not at(engine, 4)
    second = at(engine, 5)
    assert len(second) == 2
    engine.run(record, [Report("w", event) for event in second])
    assert len(change(engine, "api", None, "3/d")) == 1
    assert not at(engine, 60)


def test_setting_one_value_keeps_the_other(engine):
    change(engine, "api", Limit("api", rate="1/s"))
    change(engine, "api", Limit("api", concurrency=3))
    assert limits.changes(engine.connection) == {"api": Limit("api", rate="1/s", concurrency=3)}


def test_a_job_counts_and_shows_at_the_limit_that_stops_it(engine):
    wide, narrow = Limit("wide", concurrency=9), Limit("narrow", concurrency=1)
    needs = [*permits_of(wide, None), *permits_of(narrow, None)]
    engine.run(record, [pending(name, *needs) for name in "abc"])
    use = limits.use(engine.connection)
    assert (use.holders, use.waiting) == ({"wide": {"a"}, "narrow": {"a"}}, {"narrow": 2})
    shown = [job_status.status(engine.connection, name).waiting_for for name in "ab"]
    assert shown == [None, "limit narrow"]
