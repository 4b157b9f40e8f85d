"""After a purge, a wipe or a restore, the system goes on with no operator."""

import contextlib
import sqlite3
import time

from broker_sched.local.scratch import remove_namespace
from tests.faults.load import last_tick
from tests.faults.store import copy_sqlite
from tests.support.lab import QUEUE_TYPE, QUEUES, until

PROOF_SECONDS = 120


def repairs(lab):
    return lab.client.request("server.get")["repairs"]


def ending(job):
    status = job.status()
    return status.state, status.reason


def test_purged_jobs_end_as_lost_and_come_back_only_on_request(on_both):
    lab, queue = on_both, on_both.names.queue("default")
    server = lab.server()
    app = lab.app()
    plain = lab.client.submit("add", args=[1, 2])
    cancelled = lab.client.submit("noop")
    run = app.submit_run({"name": "w", "steps": {"a": {"task": "add", "args": [2, 2]}}})
    until(lambda: lab.depth(queue) == 3)
    lab.channel.queue_purge(queue)
    cancelled.cancel()
    lab.worker()

    until(lambda: repairs(lab) == {"lost_job": 2, "confirmed_cancel": 1}, PROOF_SECONDS)
    server.says("jobs ended as lost")
    assert (ending(plain), run.status().state) == (("failed", "lost"), "failed")
    assert lab.client.request("jobs.resend", {"all": True}) == {"count": 2}
    assert (plain.result(30), run.result(30)) == (3, {"a": 4})


def test_a_wiped_broker_gets_its_jobs_and_pauses_back(lab):
    server = lab.server()
    worker = lab.worker()
    lab.client.request("queues.pause", {"name": "default"})
    worker.says("paused queues: default")
    jobs = [lab.client.submit("sleep", args=[n]) for n in range(3)]
    assert [job.status().state for job in jobs] == ["queued"] * 3
    with server.frozen(), worker.frozen():
        remove_namespace(lab.url, lab.namespace, QUEUES)

    server.says("the broker has been wiped").says("jobs sent again", seconds=PROOF_SECONDS)
    until(lambda: lab.depth(lab.names.queue("default")) >= 3)
    lab.worker().says("paused queues: default")
    assert lab.started() == []
    client = lab.new_client()
    client.request("queues.resume", {"name": "default"})
    assert [client.job(job.id).result(30) for job in jobs] == sorted(lab.started()) == [0, 1, 2]


def test_a_restored_store_lets_go_of_jobs_that_have_ended_since(lab):
    server = lab.server()
    lab.worker()
    run = lab.client.submit_run({"name": "w", "steps": {"a": {"task": "exclusive", "args": ["a"]}}})
    until(lambda: lab.client.job(f"{run.id}/a").status().state == "running")
    with contextlib.closing(sqlite3.connect(lab.database)) as database:  # Or it is sent again.
        until(lambda: not database.execute("SELECT 1 FROM outbox").fetchall())
    copy_sqlite(lab.database, lab.folder / "backup.db")
    lab.open_gate("open")
    run.result(30)
    server.stop()
    copy_sqlite(lab.folder / "backup.db", lab.database)

    lab.server()
    assert lab.client.submit("exclusive", args=["next"]).result(PROOF_SECONDS) == "next"
    assert (run.status().state, lab.started()) == ("failed", ["a", "next"])


def test_a_restored_store_learns_of_later_pauses_and_resumes(lab):
    def paused():
        return {q["name"] for q in lab.client.request("queues.list")["queues"] if q["paused"]}

    server = lab.server()
    worker = lab.worker("--queue", "default, other", log_level="info")
    lab.client.request("queues.pause", {"name": "other"})
    copy_sqlite(lab.database, lab.folder / "backup.db")
    lab.client.request("queues.resume", {"name": "other"})
    lab.client.request("queues.pause", {"name": "default"})
    worker.says("paused queues: default")
    server.stop()
    copy_sqlite(lab.folder / "backup.db", lab.database)

    lab.server()
    until(lambda: repairs(lab) == {"forgotten_pause": 2}, PROOF_SECONDS)
    assert paused() == {"default"}


def test_jobs_that_are_slow_deep_in_a_queue_or_held_by_a_worker_are_left_alone(lab):
    """Each purged job of the queue `later` shows that the rescuer has made a whole round."""
    assert lab.cli("setup", "--queue", "other", "--queue", "later").returncode == 0
    lab.server()
    lab.worker("--concurrency", 1, "--queue", "default, other")
    slow = lab.client.submit("gated", args=["slow"])
    until(lab.started)
    jobs = [slow, lab.client.submit("sleep", args=["held"], queue="other")]
    jobs += lab.client.submit_many({"task": "sleep", "args": [n]} for n in range(20))
    for rounds in (1, 2):
        lab.client.submit("noop", queue="later")
        lab.channel.queue_purge(lab.names.queue("later"))
        until(lambda rounds=rounds: repairs(lab).get("lost_job", 0) >= rounds, PROOF_SECONDS)
    assert repairs(lab) == {"lost_job": 2}
    lab.open_gate("open")
    assert sorted(str(job.result(30)) for job in jobs) == sorted(map(str, lab.started()))


def test_a_schedule_that_a_clock_left_in_the_future_resumes(lab):
    server = lab.server()
    lab.client.request("schedules.put", {"name": "s", "every": 1, "job": {"task": "tick"}})
    server.stop()
    with contextlib.closing(sqlite3.connect(lab.database)) as database, database:
        database.execute("UPDATE schedules SET next_at = next_at + 86400")
    lab.fleet()
    until(lambda: len(lab.started()) >= 3)
    assert repairs(lab) == {"future_time": 1}


def test_a_schedule_keeps_time_on_a_server_that_started_with_its_clock_ahead(lab):
    lab.variables["CLOCK_AHEAD"] = "3600"
    server = lab.start("server", "shifted_clock:app").says("server is ready")
    lab.client.request("schedules.put", {"name": "s", "every": 1, "job": {"task": "tick"}})
    assert until(lambda: last_tick(lab, "s")) > time.time() + 3000
    (lab.folder / f"clock-{server.popen.pid}").write_text("")
    until(lambda: last_tick(lab, "s") <= time.time())


def test_a_large_run_goes_on_after_its_server_is_killed(on_both):
    lab = on_both
    server = lab.server()
    step = {"task": "swallow", "for_each": list(range(10_000))}
    run = lab.client.submit_run({"name": "w", "steps": {"each": step}})
    until(lambda: lab.depth(lab.names.queue("default")))
    server.stop(9)
    assert lab.depth(lab.names.queue("default")) < 10_000
    lab.fleet()
    assert run.result(150) == {"each": [1] * 10_000}


def test_a_job_that_gathers_is_not_taken_for_lost_and_hides_no_loss(lab):
    lab.server()
    purged = lab.client.submit("noop")
    until(lambda: lab.depth(lab.names.queue("default")))
    lab.channel.queue_purge(lab.names.queue("default"))
    gathering = lab.client.submit("batch.large", args=[1])
    lab.worker(app="flowing:app")
    until(lambda: not lab.depth(lab.names.queue("default")))
    assert lab.client.request("jobs.resend", {"task": "batch.large"})["count"] == 0
    # A quorum queue counts the cancelled consumer that holds the job, so there the proof waits.
    if QUEUE_TYPE == "classic":
        until(lambda: purged.status().reason == "lost", PROOF_SECONDS)
    assert gathering.status().state == "queued"
