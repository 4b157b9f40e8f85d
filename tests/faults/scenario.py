"""One run: load, faults, a wait for the end, and the verdict."""

import time
from random import Random

import sqlalchemy as sa

from broker_sched.model.retry import LADDER_LEVELS
from tests.faults import checker
from tests.faults.load import Load
from tests.support.lab import until

_UNFINISHED = """SELECT (SELECT count(*) FROM outbox) + (SELECT count(*) FROM slots) + count(*)
    FROM jobs WHERE state IN ('scheduled', 'waiting', 'queued', 'running', 'retrying')"""
_QUEUED = "SELECT id FROM jobs WHERE state = 'queued'"
_JOBS = """SELECT id, task, state, attempt, reason, result, tick,
    step = 'item' AND item IS NULL AS is_fan_out FROM jobs"""


def run(deployment, faults, *, jobs, seed=1, rate=200, stall_timeout=90):
    """Injects the faults one by one under load, and returns the checker's verdict.

    The load lasts until the faults are over and at least `jobs` are confirmed.
    """
    lab = deployment.lab
    random = Random(seed)
    windows = []  # From the start of each fault to the recovery.
    resent = 0
    deployment.until_recovered()
    with Load(lab, seed, rate).running() as load:
        for inject in faults:
            time.sleep(random.uniform(2, 5))  # Also lets a node write down its new queues.
            began = time.time()
            inject(deployment, random)
            deployment.until_recovered()
            windows.append((began, time.time()))
            print(
                f"{inject.__name__}: {time.time() - began:.1f} s; {len(load.jobs):,} jobs",
                flush=True,
            )
        until(lambda: len(load.jobs) >= jobs, 60 + 5 * jobs / rate)
    engine = sa.create_engine(
        lab.settings["database_url"].replace("postgresql:", "postgresql+psycopg:"),
        isolation_level="AUTOCOMMIT",
        poolclass=sa.NullPool,
    )
    with engine.connect() as store:
        if left := _until_finished(deployment, store, min(stall_timeout, 10)):
            # A dying broker may have passed on an unconfirmed job's copy, and lost the job.
            for job_id in load.unconfirmed & set(store.scalars(sa.text(_QUEUED))):
                resent += lab.client.request("jobs.resend", {"ids": [job_id]}, timeout=60)["count"]
            left = _until_finished(deployment, store, stall_timeout)
        for process in deployment.workers + deployment.servers:
            process.stop()
        rows = {row.id: row for row in store.execute(sa.text(_JOBS))}
        runs = dict(store.execute(sa.text("SELECT id, state FROM runs")).all())
    executions = checker.read_ledger(lab.folder / "executions")
    verdict = checker.check(load, executions, rows, runs, windows)
    verdict.breach("unfinished rows in the store", [left] if left else [])
    verdict.breach("a process crashed", deployment.crashes())
    verdict.breach("stuck in a queue", _queue_depths(lab).items())
    verdict.figures["unconfirmed jobs resent"] = resent
    verdict.figures["faults"] = len(windows)
    verdict.figures["seconds"] = round(load.ended - load.began)
    verdict.figures["seconds in a fault"] = round(sum(end - start for start, end in windows))
    return verdict


def _until_finished(deployment, store, stall_timeout):
    """Waits while the work makes progress, and returns how many unfinished rows are left."""
    least, deadline = float("inf"), 0
    while True:
        deployment.restart_dead()
        left = store.scalar(sa.text(_UNFINISHED))
        if (total := left + sum(_queue_depths(deployment.lab).values())) < least:
            least, deadline = total, time.time() + stall_timeout
        if not total or time.time() > deadline:
            return left
        time.sleep(0.5)


def _queue_depths(lab):
    """Returns the depth of each queue that is not empty. It needs the first node to be up."""
    names = lab.names
    queues = [names.queue("default"), names.tracker, names.dead, names.aside]
    queues += map(names.retry, range(LADDER_LEVELS))
    return {queue: depth for queue in queues if (depth := lab.depth(queue))}
