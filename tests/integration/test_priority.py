import pytest

from tests.support.lab import until


def submit_all(lab, task, labels, *args, **fields):
    jobs = [{"task": task, "args": [label, *args], **fields} for label in labels]
    return lab.client.submit_many(jobs)


def test_a_critical_job_starts_next(lab):
    lab.worker("--concurrency", 1)
    lab.client.submit_many({"task": "sleep", "args": [n, 0.3], "priority": "low"} for n in range(2))
    submit_all(lab, "gated", range(2, 20), priority="low")
    until(lambda: 2 in lab.started())
    lab.client.submit("sleep", args=["critical"], priority="critical")
    lab.open_gate("open")
    until(lambda: len(lab.started()) > 3)
    assert lab.started()[:4] == [0, 1, 2, "critical"]


@pytest.mark.strict_priorities
def test_a_backlog_runs_by_priority_then_by_age(lab):
    wanted = [[priority, n] for priority in range(10, 0, -1) for n in range(30)]
    lab.client.submit_many(
        {"task": "sleep", "args": [label], "priority": label[0]}
        for label in sorted(wanted, key=lambda label: label[::-1])
    )
    lab.worker("--concurrency", 1)
    until(lambda: len(lab.started()) == len(wanted))
    assert lab.started() == wanted


def test_priority_holds_across_queues(lab):
    assert lab.cli("setup", "--queue", "other").returncode == 0
    submit_all(lab, "sleep", ["low"] * 3, 0.3, priority=1)
    submit_all(lab, "sleep", ["high"] * 3, 0.3, priority=7, queue="other")
    lab.worker("--concurrency", 1, "--queue", "default, other")
    until(lambda: len(lab.started()) == 6)
    assert lab.started() == ["high"] * 3 + ["low"] * 3


def test_a_worker_takes_only_its_queues(lab):
    lab.fleet("--queue", "other")
    lab.client.submit("sleep", args=["default"])
    assert lab.client.submit("sleep", args=["other"], queue="other").result(30) == "other"
    assert (lab.started(), lab.depth(lab.names.queue("default"))) == (["other"], 1)


def test_a_warmed_up_worker_does_not_hoard(lab):
    lab.fleet()
    lab.client.submit_many([{"task": "noop"}] * 5000)[-1].result(60)
    jobs = submit_all(lab, "gated", range(40))
    until(lambda: len(lab.started()) == 8)
    until(lambda: lab.depth(lab.names.queue("default")) == 32)
    lab.worker()
    until(lambda: len(lab.started()) == 16)
    assert len({entry["pid"] for entry in lab.ledger()}) == 2
    lab.open_gate("open")
    assert [job.result(30) for job in jobs] == sorted(lab.started()) == list(range(40))


def test_slow_jobs_in_some_slots_leave_the_others_working(lab):
    lab.fleet("--concurrency", 3)
    submit_all(lab, "gated", "ab")
    jobs = submit_all(lab, "sleep", range(300))
    assert [job.result(30) for job in jobs] == list(range(300))
    assert len(lab.started()) == 302
