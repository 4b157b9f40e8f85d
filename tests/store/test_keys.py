"""Keys that hold for less than a job's life, and debouncing."""

import json
import random

import msgspec
import pytest

from broker_sched import State
from broker_sched.amqp.forwarding import pack_properties
from broker_sched.engine import cancel, timers
from broker_sched.engine.record import record
from broker_sched.model.job import Job
from broker_sched.model.limits import Permit
from broker_sched.model.times import iso_time
from broker_sched.protocol.requests import ListJobs, PickJob
from broker_sched.store.queries import job_status, search
from broker_sched.store.rows import DeadLetter, PendingJob, Report
from tests.support.store import START, at, ended, taken


def submit(job_id, seconds=0, needs=None, **fields):
    job = Job("t", args=[job_id], id=job_id, key="k", **fields)
    reply = pack_properties({"reply_to": "answers", "correlation_id": job_id})
    body, needs = msgspec.json.encode(job), needs and msgspec.json.encode([needs])
    return PendingJob.of(
        job, job_id, START + seconds, phase=1 << 31, body=body, properties=reply, needs=needs
    )


def hear(engine, seconds, *records):
    """Returns the jobs that the server releases on hearing of these at that time."""
    engine.now = START + seconds
    engine.run(record, records)
    return taken(engine)


def report(event, started, finished=None):
    event = msgspec.structs.replace(event, started_at=START + started)
    if finished is None:
        return Report("w", event)
    return Report("w", msgspec.structs.replace(ended(event).event, finished_at=START + finished))


def leads_to(engine, *ids):
    return "".join(job_status.status(engine.connection, each).id for each in ids)


def ids(events):
    return [event.id for event in events]


@pytest.mark.parametrize(
    ("unique", "jobs"), [("unstarted", "aacd"), ("unfinished", "aaad"), ("retained", "aaaa")]
)
def test_a_key_holds_until_its_point(engine, unique, jobs):
    (first,) = hear(engine, 0, submit("a", unique=unique))
    hear(engine, 1, submit("b", 1, unique=unique))
    hear(engine, 2, report(first, 2))
    more = hear(engine, 3, submit("c", 3, unique=unique))
    hear(engine, 4, report(first, 2, 4), *(report(each, 4, 4) for each in more))
    hear(engine, 5, submit("d", 5, unique=unique))
    assert leads_to(engine, *"abcd") == jobs
    listed = search.page(engine.connection, ListJobs(key="k"), None).jobs
    assert {(job.id, job.key) for job in listed} == {(each, "k") for each in jobs}

    repeats = [submit(each, unique=unique) for each in "abcd"]
    assert not hear(engine, 6, *repeats)
    assert leads_to(engine, *"abcd") == jobs


@pytest.mark.parametrize(("unique", "finished"), [("unstarted", 9), ("unfinished", 2)])
def test_a_submit_is_not_merged_into_a_job_that_had_passed_its_point(engine, unique, finished):
    (first,) = hear(engine, 0, submit("a", unique=unique))
    for second, name in [(1, "b"), (3, "c"), (4, "d")]:
        assert not hear(engine, second, submit(name, second, unique=unique))
    assert job_status.submitted(engine.connection, ["c"])["c"].id == "c"

    def answered():
        replies = (m for m in engine.released if m.routing_key == "answers")
        return {m.properties["correlation_id"]: json.loads(m.body)["id"] for m in replies}

    engine.now = START + 10
    engine.run(record, [report(first, 2, finished)])
    assert answered() == {"b": "a"}
    (second,) = taken(engine)
    assert leads_to(engine, *"abcd") == "aadd"
    engine.run(record, [report(second, 10, 11)])
    assert answered() == {"c": "d"}  # Its worker answers the job's own address.


@pytest.mark.parametrize("seed", range(5))
def test_every_submit_leads_to_a_job_that_starts_after_it_however_late_reports_are(engine, seed):
    chance, queue, unheard, submits, starts = random.Random(seed), [], [], {}, {}
    for now in range(10_000):
        if now < 150 and chance.random() < 0.5:
            submits[f"j{now}"] = now
            unheard += [submit(f"j{now}", now, unique="unstarted")] * chance.choice([1, 1, 2])
        elif queue and chance.random() < 0.5:
            event = queue.pop(0)
            assert starts.setdefault(event.id, now) == now
            unheard += [report(event, now), report(event, now, now + 0.5)]
        if chance.random() < 0.4:
            chance.shuffle(unheard)
            count = chance.randint(1, 6)
            queue += hear(engine, now + 0.6, *unheard[:count])
            del unheard[:count]
        if now > 150 and not (queue or unheard):
            break
    assert len(starts) < len(submits)
    for job_id, submitted_at in submits.items():
        assert starts[leads_to(engine, job_id)] > submitted_at


def test_a_burst_runs_once_with_the_latest_arguments_whatever_the_order(engine):
    hear(engine, 0, submit("a", 0, debounce=5, meta={"v": 1}), submit("b", 1, debounce=5))
    hear(engine, 4, submit("d", 3, debounce=5, meta={"v": 4}, priority=9))
    hear(engine, 4, submit("c", 2, debounce=5), submit("a", 0, debounce=5))
    assert not at(engine, 7.9)
    engine.now = START + 8
    engine.run(timers.run_due, 0)
    (message,) = engine.released
    wanted = {"task": "t", "args": ["d"], "id": "a", "key": "k", "meta": {"v": 4}, "priority": 9}
    assert (json.loads(message.body), message.properties["priority"]) == (wanted, 9)
    assert ids(search.page(engine.connection, ListJobs(meta={"v": 4}), None).jobs) == ["a"]
    taken(engine)

    assert not hear(engine, 8, submit("e", 8, debounce=5), submit("d", 3, debounce=5))
    assert ids(at(engine, 13)) == ["e"]
    assert leads_to(engine, *"abcde") == "aaaae"


def test_debounce_max_bounds_the_wait(engine):
    released = []
    for now in range(0, 30, 2):
        released += [(event.id, now) for event in at(engine, now)]
        hear(engine, now, submit(f"{now:02}", now, debounce=5, debounce_max=12))
    assert released == [("00", 12), ("12", 24)]


def test_a_debounced_job_takes_new_arguments_while_it_waits_for_a_permit(engine):
    one = Permit("one", 1)
    hear(engine, 0, submit("a", 0, one, debounce=1))
    (first,) = at(engine, 1)
    hear(engine, 2, submit("b", 2, one, debounce=1))
    assert not at(engine, 3)
    hear(engine, 4, submit("c", 4, one, debounce=1))
    assert not hear(engine, 4.5, report(first, 1, 4.5))
    assert ids(at(engine, 5)) == ["b"]
    assert job_status.status(engine.connection, "c").job["args"] == ["c"]


def test_a_cancel_that_comes_first_hits_only_earlier_submits(engine):
    engine.now = START + 1
    engine.run(cancel.cancel_job, PickJob(task="t", key="k"))
    both = submit("a", 0, unique="unfinished"), submit("b", 2, unique="unfinished")
    assert ids(hear(engine, 3, *both)) == ["b"]
    assert job_status.status(engine.connection, "a").state is State.CANCELLED


def test_a_cancel_takes_the_unsure_duplicates_too(engine):
    (first,) = hear(engine, 0, submit("a", unique="unstarted"))
    hear(engine, 2, submit("b", 2, unique="unstarted"))
    engine.run(cancel.cancel_job, PickJob("b"))
    assert not hear(engine, 3, report(first, 1))


def test_a_retained_key_gives_way_to_code_that_no_longer_retains_it(engine):
    (first,) = hear(engine, 0, submit("a"))
    hear(engine, 1, report(first, 0, 1))
    assert ids(hear(engine, 2, submit("b", 2, unique="unfinished"))) == ["b"]
    assert job_status.status(engine.connection, "a").key == "k"


@pytest.mark.parametrize("waits", [{}, {"delay": 3}], ids=["in its queue", "in the store"])
def test_a_job_that_can_only_expire_holds_no_key(engine, waits):
    hear(engine, 0, submit("a", unique="unfinished", expires_at=iso_time(START + 5), **waits))
    assert ids(hear(engine, 100, submit("b", 100, unique="unfinished"))) == ["b"]


def test_a_slow_server_does_not_replace_a_later_duplicate(engine):
    (first,) = hear(engine, 0, submit("a", unique="unstarted"))
    hear(engine, 3, submit("c", 3, unique="unstarted"))
    hear(engine, 1, submit("b", 1, unique="unstarted"))
    assert ids(hear(engine, 4, report(first, 2))) == ["c"]
    assert leads_to(engine, *"abc") == "aac"


def test_a_dead_letter_that_overtakes_its_report_fails_no_later_submit(engine):
    (first,) = hear(engine, 0, submit("a", unique="unfinished"))
    hear(engine, 3, submit("b", 3, unique="unfinished"))
    event = msgspec.structs.replace(first, state=State.FAILED, finished_at=START + 4)
    assert ids(hear(engine, 4, DeadLetter(event, b"", b"{}"))) == ["b"]


def test_a_cancel_of_one_job_spares_the_submits_after_its_start(engine):
    (first,) = hear(engine, 0, submit("a", unique="unstarted"))
    hear(engine, 3, submit("b", 3, unique="unstarted"))
    engine.run(cancel.cancel_job, PickJob("a"))
    assert ids(hear(engine, 4, report(first, 1, 2))) == ["b"]


def test_a_submit_that_was_cancelled_in_advance_leaves_the_waiting_job_alone(engine):
    hear(engine, 0, submit("a", debounce=5))
    engine.run(cancel.cancel_job, PickJob("b"))
    hear(engine, 1, submit("b", 1, debounce=5))
    first, second = (job_status.status(engine.connection, each) for each in "ab")
    assert (first.job["args"], second.state, second.key) == (["a"], State.CANCELLED, "k")


def test_a_submit_with_no_debounce_ends_the_wait_with_its_arguments(engine):
    hear(engine, 0, submit("a", debounce=5))
    assert ids(hear(engine, 1, submit("b", 1))) == ["a"]
    assert job_status.status(engine.connection, "b").job["args"] == ["b"]
