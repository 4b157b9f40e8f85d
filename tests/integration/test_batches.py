"""A function that gets many jobs at once, in a real worker."""

import pytest

from broker_sched import Batch
from tests.support.lab import until


def submit(lab, task, values, **fields):
    jobs = [{"task": task, "args": [v], "meta": {"number": v}} | fields for v in values]
    return lab.client.submit_many(jobs)


def batches(lab):
    return [entry["label"] for entry in lab.ledger("batch")]


def ends(lab, jobs):
    return [(end["result"] or end["reason"], end["attempt"]) for end in map(lab.ended, jobs)]


@pytest.fixture
def worker(lab):
    return lab.fleet("--concurrency", 1, app="flowing:app")


@pytest.mark.parametrize("executor", ["thread", "asyncio", "process"])
def test_one_bad_item_fails_alone(lab, worker, executor):
    jobs = submit(lab, f"batch.{executor}", [1, "text", 0, 2, 4])
    assert ends(lab, jobs) == [
        (1, 1),
        ("invalid_arguments", 1),
        ("exception", 1),
        (0.5, 1),
        (0.25, 1),
    ]
    assert batches(lab) == [[1, 0, 2, 4]]

    jobs = submit(lab, f"batch.{executor}", [1, 2, 13, 4, 5])
    assert ends(lab, jobs) == [(1, 2), (0.5, 2), ("not_retryable", 2), (0.25, 2), (0.2, 2)]
    assert sorted(batches(lab)[2:]) == [[1], [2], [4], [5], [13]]


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_an_item_that_kills_its_process_fails_alone(lab, worker, executor):
    jobs = submit(lab, f"batch.{executor}", [1, 2, 666, 4, 5])
    assert [result for result, _ in ends(lab, jobs)] == [1, 0.5, "crashed", 0.25, 0.2]


def test_batches_fill_on_one_slot_beside_other_tasks(lab, worker):
    tasks = ["batch.large", "batch.other", "identity"]
    jobs = lab.client.submit_many({"task": task, "args": [1]} for _ in range(600) for task in tasks)
    until(lambda: lab.client.stats().counts["succeeded"] == len(jobs), 60)
    assert list(map(len, batches(lab))) == [300] * 4


def test_a_smaller_batch_starts_after_its_wait_and_an_item_is_retried(lab, worker):
    jobs = submit(lab, "batch.soon", [2, 0], max_retries=2)
    assert ends(lab, jobs) == [(0.5, 1), ("exception", 3)]


def test_a_job_that_waits_for_its_batch_can_be_cancelled_and_outlives_its_worker(lab, worker):
    cancelled, *others = submit(lab, "batch.thread", [7, 1, 2])
    until(lambda: not lab.depth(lab.names.queue("default")))
    cancelled.cancel()
    until(lambda: "dropped" in worker.output)
    assert worker.stop() == 0
    lab.worker(app="flowing:app")
    others += submit(lab, "batch.thread", [4, 5, 10])
    assert ends(lab, others) == [(1, 1), (0.5, 1), (0.25, 1), (0.2, 1), (0.1, 1)]
    assert lab.ended(cancelled)["state"] == "cancelled"


def test_a_call_is_interrupted_only_once_all_its_jobs_are_cancelled(lab, worker):
    first, second = submit(lab, "batch.gated", "ab")
    until(lambda: second.status().state == "running")
    assert first.cancel() == "already_started"
    lab.client.request("queues.pause", {"name": "default"})
    worker.says("paused queues: default")  # So it has heard of the cancel.
    assert not lab.ledger("cancelled")
    second.cancel()
    assert [lab.ended(job)["state"] for job in (first, second)] == ["cancelled"] * 2


def test_the_items_of_a_fan_out_share_calls_within_their_limit(lab, worker):
    steps = {"fan": {"task": "batch.limited", "for_each": [1, 2, 4, 5, 10, 20]}}
    run = lab.client.submit_run({"name": "w", "steps": steps})
    assert run.result(30) == {"fan": [1, 0.5, 0.25, 0.2, 0.1, 0.05]}
    assert max(map(len, batches(lab))) <= 3


def test_a_batch_starts_before_the_backlog_that_took_the_slot_while_it_gathered(lab):
    lab.fleet("--concurrency", 1, app="flowing:app")
    slow = [{"task": "sleep", "args": [number, 3 if number == 0 else 0]} for number in range(5)]
    batched, *_, last = lab.client.submit_many([{"task": "batch.second", "args": [1]}, *slow])
    assert (batched.result(30), last.result(30)) == (1, 4)
    assert batched.status().started_at < last.status().started_at


def test_a_job_that_has_had_its_turn_waits_for_no_others(lab):
    lab.fleet(app="flowing:app")
    assert lab.client.submit("batch.large", args=[1], fair_key="a").result(30) == 1


def test_a_childs_results_may_be_large_together(lab):
    lab.fleet(app="flowing:app")
    jobs = lab.client.submit_many([{"task": "batch.bulky", "args": [180_000]}] * 200)
    end = lab.ended(jobs[0])
    assert (end["state"], end["attempt"]) == ("succeeded", 1)


def test_leaving_running_starts_a_batch_that_is_still_gathering(lab):
    app, calls = lab.app(), []
    collect = app.task(name="collect", batch=Batch(100, wait=600))(lambda got: calls.append(got))
    with app.running():
        collect.submit(1)
    assert calls == [[1]]
