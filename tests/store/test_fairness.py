"""Jobs that take turns by their fair key."""

import itertools

from broker_sched import Limit, State
from broker_sched.engine import bulk, cancel, rescue, resend
from broker_sched.engine.record import record
from broker_sched.model.limits import permits_of
from broker_sched.model.times import iso_time
from broker_sched.model.workflow import Step
from broker_sched.protocol.requests import PickJob
from broker_sched.store.queries import job_status, permits
from tests.support.store import START, at, ended, heartbeat, pending, start, taken

ONE = permits_of(Limit("one", concurrency=1), None)
_numbers = itertools.count()


def submit(engine, tenant, count, *needs, **fields):
    ids = [f"{tenant}-{next(_numbers)}" for _ in range(count)]
    engine.run(record, [pending(each, *needs, fair_key=tenant, **fields) for each in ids])
    engine.continue_all()
    return ids


def work_off(engine, most=10**6):
    """One slow worker. Returns the tenant of each job that it has run, in order."""
    order = []
    while len(order) < most and engine.released:
        rest, engine.released = engine.released[1:], engine.released[:1]
        (event,) = taken(engine)
        order.append(event.id.rpartition("-")[0])
        engine.released = rest
        engine.now += 1000
        engine.run(record, [ended(event)])
        engine.continue_all()
    return order


def test_keys_alternate_and_a_late_one_gets_no_more_than_its_share(engine):
    submit(engine, "a", 30)
    assert work_off(engine, 10) == ["a"] * 10
    submit(engine, "b", 4)
    submit(engine, "c", 2)
    assert "".join(work_off(engine, 17)) == "aaa" + "bca" * 2 + "ba" * 2 + "aaaa"
    assert not [check.repair for check in rescue.CHECKS if check.find(engine.connection)]


def test_the_jobs_of_one_key_keep_their_order(engine):
    ids = submit(engine, "a", 5) + submit(engine, "a", 5)
    released = taken(engine)
    for event in released:
        engine.run(record, [ended(event)])
        released += taken(engine)
    assert [event.id for event in released] == ids


def test_a_stream_of_new_keys_does_not_starve_a_backlog(engine):
    submit(engine, "a", 30)
    order = []
    for number in range(20):
        submit(engine, f"new{number}", 1)
        order += work_off(engine, 1)
    assert 3 <= order[4:].count("a") <= 10


def test_each_of_many_keys_is_served_once_in_a_round(engine):
    engine.run(record, [pending(f"{k}-{n}", fair_key=str(k)) for k in range(600) for n in range(3)])
    first = taken(engine) + heartbeat(engine, slots=600)
    engine.continue_all()
    assert [event.id for event in first + taken(engine)] == [f"{k}-0" for k in range(600)]


def test_a_higher_priority_goes_first_whoever_has_it(engine):
    submit(engine, "low", 5, priority=2)
    submit(engine, "high", 4, priority=8)
    assert work_off(engine) == ["low", *["high"] * 4, *["low"] * 4]


def test_the_queue_is_as_deep_as_the_fleet_has_slots(engine):
    submit(engine, "a", 100)
    assert len(taken(engine)) == 1
    assert len(heartbeat(engine, "one", slots=8)) == 7
    assert not heartbeat(engine, "elsewhere", slots=50, queues=["other"])
    released = heartbeat(engine, "two", slots=4)
    assert len(released) == 4
    assert not heartbeat(engine, "one", slots=8, state="draining")
    engine.run(record, [ended(event) for event in released])
    assert not taken(engine)


def test_quick_jobs_deepen_the_queue_and_a_lull_undoes_that(engine):
    submit(engine, "a", 400)
    released = taken(engine) + heartbeat(engine, slots=2)
    for _ in range(8):
        engine.now += 0.01
        engine.run(record, [ended(event) for event in released])
        released = taken(engine)
    assert len(released) > 20
    engine.now += 10
    engine.run(record, [ended(released[0])])
    assert not taken(engine)


def test_a_job_in_its_backoff_makes_room(engine):
    first, second = submit(engine, "a", 2)
    (event,) = taken(engine)
    assert [job_status.status(engine.connection, i).waiting_for for i in (first, second)] == [
        None,
        "turn",
    ]
    engine.run(record, [ended(event, State.RETRYING)])
    assert [event.id for event in taken(engine)] == [second]


def test_keys_take_turns_at_a_limit_too(engine):
    submit(engine, "a", 8, *ONE)
    submit(engine, "b", 2, *ONE)
    order = work_off(engine, 3)
    submit(engine, "b", 1, *ONE)
    assert "".join(order + work_off(engine)) == "aabababaaaa"


def test_a_job_that_stops_waiting_for_its_turn_frees_its_permits(engine):
    submit(engine, "plain", 1)
    (cancelled,) = submit(engine, "a", 1, *ONE)
    (expired,) = submit(engine, "a", 1, *ONE, expires_at=iso_time(START + 5))
    (last,) = submit(engine, "a", 1, *ONE)

    def holders():
        return [
            row[0]
            for row in permits.holding_attempts(engine.connection, [cancelled, expired, last])
        ]

    assert holders() == [cancelled]
    engine.run(cancel.cancel_job, PickJob(cancelled))
    assert holders() == [expired]
    (running,) = at(engine, 6)
    assert holders() == [last]
    engine.run(record, [ended(running)])
    assert [(event.id, event.granted) for event in taken(engine)] == [(last, True)]


def test_a_job_that_is_debounced_again_does_not_wait_for_its_own_permit(engine):
    submit(engine, "plain", 1)
    engine.run(record, [pending("a-0", *ONE, fair_key="a", key="k", debounce=1)])
    (running,) = at(engine, 2)
    again = pending("a-1", *ONE, fair_key="a", key="k", debounce=5)
    engine.run(record, [again, ended(running)])
    assert [event.id for event in at(engine, 6)] == ["a-0"]


def test_a_job_that_loses_its_fair_key_by_a_debounce_does_not_wait_for_its_own_permit(engine):
    submit(engine, "plain", 1)
    engine.run(record, [pending("a-0", *ONE, fair_key="a", key="k", debounce=1)])
    at(engine, 2)
    engine.run(record, [pending("a-1", *ONE, key="k", debounce=5)])
    assert [event.id for event in at(engine, 6)] == ["a-0"]


def test_a_job_that_comes_back_for_its_permits_makes_room(engine):
    engine.run(record, [pending("holder", *ONE)])
    taken(engine)
    (limited,) = submit(engine, "a", 1)
    (other,) = submit(engine, "b", 1)
    assert [event.id for event in taken(engine)] == [limited]
    back = pending(limited, *ONE)
    back.phase *= 2
    engine.run(record, [back])
    assert [event.id for event in taken(engine)] == [other]


def test_a_resend_keeps_its_turn_and_a_replay_draws_a_new_one(engine):
    first, _ = submit(engine, "a", 2)
    taken(engine)
    engine.run(resend.resend, [first])
    (event,) = taken(engine)
    engine.run(record, [ended(event, State.FAILED)])
    submit(engine, "b", 3)
    engine.run(bulk.replay_job, PickJob(first))
    assert job_status.status(engine.connection, first).waiting_for == "turn"
    assert work_off(engine) == ["a", "b", "b", "a", "b"]


def test_a_fan_out_takes_turns_and_its_run_is_not_taken_for_stuck(engine):
    (event,) = start(engine, fan=Step("t", for_each=list(range(6)), fair_key="a"))
    (other,) = submit(engine, "b", 1)
    assert not [check.repair for check in rescue.CHECKS if check.find(engine.connection)]
    engine.run(record, [ended(event)])
    assert [event.id for event in taken(engine)] == ["r/fan/1", other]


def test_submits_cannot_put_off_a_debounced_job_that_is_due(engine):
    submit(engine, "big", 30)
    order = []
    for number in range(20):
        job = pending(f"doc-{number}", fair_key="small", key="k", debounce=1, debounce_max=1)
        job.submitted_at, job.run_at = engine.now - 1, engine.now
        engine.run(record, [job])
        order += work_off(engine, number % 2)
    assert "doc" in order[:4]


def test_a_job_holds_no_shared_permit_behind_its_keys_other_jobs(engine):
    submit(engine, "big", 30)
    submit(engine, "big", 1, *ONE)
    submit(engine, "small", 1, *ONE)
    assert work_off(engine).index("small") < 10


def test_a_job_that_expires_as_it_gets_its_permit_frees_it(engine):
    submit(engine, "a", 1, *ONE)
    submit(engine, "a", 1, *ONE, expires_at=iso_time(START + 5))
    (last,) = submit(engine, "a", 1, *ONE)
    (running,) = taken(engine)
    engine.now = START + 5.001
    engine.run(record, [ended(running)])
    assert [event.id for event in taken(engine)] == [last]
