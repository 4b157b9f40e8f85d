"""Tenants take turns, however their jobs were submitted."""

from tests.support.lab import until


def waiting(lab):
    return lab.client.stats().counts["waiting"]


def test_a_tenant_overtakes_the_backlog_of_another(on_both, cli):
    lab = on_both
    lab.fleet("--concurrency", 1)
    if lab.settings["database_url"].startswith("postgres"):
        lab.server()
    flood = lab.client.submit_many(
        {"task": "gated", "args": ["a"], "fair_key": 1} for _ in range(200)
    )
    lab.publish({"task": "gated", "args": ["b"], "fair_key": "b"}, exchange=lab.names.admit)
    lab.publish(
        {"task": "gated", "args": ["c"], "fair_key": "c", "id": "c"}, exchange=lab.names.admit
    )
    assert cli("submit", "gated", "d", "--fair-key", "d").exit_code == 0
    until(lambda: waiting(lab) == 202)
    lab.open_gate("open")
    flood[-1].result(60)
    assert {"b", "c", "d"} < set(lab.started()[:10])
    until(lambda: len(lab.started()) == 203)


def test_a_worker_applies_fair_by_to_a_job_that_was_submitted_by_name(lab):
    lab.fleet("--concurrency", 2, app="flowing:app")
    lab.client.request("queues.pause", {"name": "default"})
    for tenant in "a" * 50 + "b":
        lab.publish({"task": "fair", "args": [tenant]}, priority=4)
    lab.client.request("queues.resume", {"name": "default"})
    until(lambda: waiting(lab) == 49)
    lab.open_gate("open")
    until(lambda: lab.client.stats().counts["succeeded"] == 51)
    assert "b" in lab.started()[:10]


def test_each_attempt_has_a_turn_and_permits_of_its_own(lab):
    lab.fleet()
    job = lab.client.submit("rated", args=["a", 2], fair_key="a")
    assert job.result(30) == 3
    assert lab.started() == ["a"] * 3


def test_a_job_that_waits_for_a_newer_worker_takes_a_new_turn_and_still_gives_up(lab):
    lab.fleet(unknown_task_timeout=2)
    copies = lab.inbox(lab.names.admit)
    job = lab.client.submit("unheard.of", fair_key="a")
    assert lab.ended(job)["reason"] == "unknown_task"
    assert lab.depth(copies) > 1
