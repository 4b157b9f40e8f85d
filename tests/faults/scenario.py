"""One run: load, faults, a wait for the end, and the verdict."""

import time
from random import Random

from broker_sched.model.retry import LADDER_LEVELS
from broker_sched.server.rescuer.service import _RETRY_GRACE
from tests.faults import checker
from tests.faults.load import Load
from tests.support.lab import until


def run(deployment, faults, *, jobs, seed=1, rate=200, retries=True, stall_timeout=90):
    """Injects the faults one by one under load, and returns the checker's verdict.

    The load lasts until the faults are over and at least `jobs` are confirmed.
    """
    lab, store, windows = deployment.lab, deployment.store, deployment.history.windows
    random = Random(seed)
    deployment.until_recovered()
    with Load(lab, deployment.shop, seed, rate, retries).running() as load:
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
    for restore in deployment.history.restores:  # It has undone the signals since its backup.
        for job_id in restore.undone() & set(load.functions):
            load.signal(lab.client.job(job_id))
    _until_finished(deployment, stall_timeout)
    for process in deployment.processes:
        process.stop()
    executions = checker.read_ledger(lab.folder / "executions")
    verdict = checker.check(load, executions, store.jobs(), store.runs(), deployment.history)
    for kind, examples in store.leftovers().items():
        verdict.breach(kind, examples)
    verdict.breach("not forwarded from the user's outbox", deployment.shop.unforwarded())
    verdict.breach("a process crashed", deployment.crashes())
    verdict.breach("stuck in a queue", _queue_depths(lab).items())
    verdict.figures["faults"] = len(windows)
    verdict.figures["seconds"] = round(load.ended - load.began)
    verdict.figures["seconds in a fault"] = round(sum(end - start for start, end in windows))
    return verdict


def _until_finished(deployment, stall_timeout):
    """Waits while the work makes progress, or a retry may yet come back or be found lost."""
    store, least, moved_at = deployment.store, float("inf"), 0
    while True:
        deployment.restart_dead()
        left = sum(map(len, store.leftovers().values())) + len(deployment.shop.unforwarded())
        if (total := left + sum(_queue_depths(deployment.lab).values())) < least:
            least, moved_at = total, time.time()
        grace_ends = store.last_retry_at() + _RETRY_GRACE
        if not total or time.time() > max(moved_at, grace_ends) + stall_timeout:
            return
        time.sleep(0.5)


def _queue_depths(lab):
    """Returns the depth of each queue that is not empty. It needs the first node to be up."""
    names = lab.names
    queues = [names.queue("default"), names.tracker, names.dead, names.aside]
    queues += map(names.retry, range(LADDER_LEVELS))
    return {queue: depth for queue in queues if (depth := lab.depth(queue))}
