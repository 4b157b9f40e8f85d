"""What operators look up and change, through the operations and the commands."""

import httpx
import pytest

from broker_sched import RequestFailed
from tests.support.lab import until


def lines_of(lab, job):
    logs = lab.client.request("jobs.logs", {"id": job.id})["logs"]
    return [[line["message"] for line in log["lines"]] for log in logs]


def test_a_jobs_log_is_kept_by_attempt_and_masked(lab, cli):
    lab.fleet()
    said = "to postgres://app:pw@db/shop with Authorization: Bearer abc"
    shown = "to postgres://app:***@db/shop with Authorization: ***"
    tasks = ("chatty", "chatty.in.child")
    jobs = [lab.client.submit(task, args=["hi", said], kwargs={"fails": 1}) for task in tasks]
    flood = lab.client.submit("chatty", args=list(map(str, range(5000))))
    for job in jobs:
        assert job.result(30) == {"token": "result-s3cret"}
        assert lines_of(lab, job) == [[f"hi, in attempt {n}", shown] for n in (1, 2)]
    assert "WARNING sample hi, in attempt 2" in cli("jobs", "logs", job.id).output
    assert "s3cret" not in cli("jobs", "show", job.id).output

    flood.result(30)
    ((first, *between, last),) = lines_of(lab, flood)
    assert (first, last) == ("0, in attempt 1", "4999, in attempt 1")
    assert f"lines not kept: {4998 - len(between):,}" in cli("jobs", "logs", flood.id).output

    quiet = lab.ended(lab.client.submit("noop"))
    assert cli("jobs", "logs", quiet["id"]).output == "It has logged nothing.\n"
    running = lab.client.submit("chatty", args=[said], kwargs={"gate": "open"})
    assert until(lambda: lines_of(lab, running)) == [[shown]]
    assert running.status().progress.message == shown

    stats = lab.client.request("tasks.stats", {"name": "chatty.in.child"})
    assert (stats["succeeded"], stats["retried"]) == (1, 1)
    assert "p99" in cli("jobs", "stats", "--task", "chatty", "--window", "7d").output
    lab.open_gate("open")


def test_a_selection_holds_a_change_to_what_was_counted_and_the_change_is_audited(on_both, cli):
    lab = on_both
    root = lab.server(http_port=0).http_url
    first, second = (lab.client.submit("noop", delay=600, fair_key="acme") for _ in range(2))
    question = lab.client.request(
        "jobs.cancel_many", {"all": True, "dry_run": True, "select": True}
    )
    assert sorted(question["ids"]) == sorted([first.id, second.id])
    late = lab.client.submit("noop", delay=600, fair_key="acme")
    assert cli("jobs", "cancel", second.id).exit_code == 0

    answer = {"all": True, "selection": question["selection"]}
    done = httpx.post(f"{root}/api/v1/jobs/cancel", json=answer).json()
    assert done == {"count": 1, "outcomes": {"cancelled": 1}}
    assert late.status().state == "scheduled"
    assert "1 scheduled" in cli("queues", "backlogs").output
    with pytest.raises(RequestFailed, match="selection"):
        lab.client.request("jobs.cancel_many", {"all": True, "selection": ""})

    by_api, by_command = lab.client.request("audit.list")["entries"]
    assert by_api["source"] == "HTTP from 127.0.0.1"
    assert by_api["change"] == f'jobs cancelled: 1, matching {{"all":true}}: {first.id!r}'
    assert f"cancel of job {second.id!r}: cancelled, by a command of '" in cli("audit").output
    assert by_command["at"] <= by_api["at"]

    assert lab.client.request("dead.purge", {"task": "noop"}) == {"count": 0}
    newest = lab.client.request("audit.list")["entries"][0]
    assert newest["change"] == 'jobs purged: 0, matching {"task":"noop"}: none'


def test_a_job_that_a_stopping_worker_hands_back_keeps_its_last_lines(lab):
    worker = lab.fleet("--grace", 0)
    job = lab.client.submit("chatty", args=["last words"], kwargs={"gate": "never"})
    until(lab.ledger)
    worker.stop()
    until(lambda: job.status().state == "queued")
    assert until(lambda: lines_of(lab, job)) == [["last words, in attempt 1"]]
