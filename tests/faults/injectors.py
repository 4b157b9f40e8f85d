"""One function for each fault. It injects the fault, lets it last a while, and undoes it."""

import contextlib
import os
import resource
import signal
import time

from tests.faults.history import Restore
from tests.faults.load import last_tick
from tests.faults.queue_faults import fill_queue, purge_queue
from tests.support.lab import until

# The longest outlasts the heartbeat, the outbox's leases and the database's idle limit.
_DURATIONS = (0.5, 2, 4, 12)
_DAY = 86400


def kill_worker(deployment, random):
    """Kills a worker process, or its supervisor and so both."""
    worker = random.choice(deployment.workers)
    with contextlib.suppress(ProcessLookupError):
        os.kill(random.choice([worker.popen.pid, *worker.descendants()[:1]]), signal.SIGKILL)


def kill_server(deployment, random):
    random.choice(deployment.servers).stop(signal.SIGKILL)


def kill_relay(deployment, random):
    """Kills a relay of the user's outbox."""
    random.choice(deployment.relays).stop(signal.SIGKILL)


def freeze_worker(deployment, random):
    with random.choice(deployment.workers).frozen():
        time.sleep(random.choice(_DURATIONS))


def freeze_server(deployment, random):
    with random.choice(deployment.servers).frozen():
        time.sleep(random.choice(_DURATIONS))


def kill_broker(deployment, random):
    """Kills and restarts the only node, or one of three."""
    node = random.choice(deployment.nodes)
    node.kill()
    if len(deployment.nodes) > 1:
        deployment.until_recovered()  # The work must go on without it.
    node.start()


def memory_alarm(deployment, random):
    node = random.choice(deployment.nodes)
    node.rabbitmqctl("set_vm_memory_high_watermark", "0.00001")
    time.sleep(random.choice(_DURATIONS))
    node.rabbitmqctl("set_vm_memory_high_watermark", "0.6")


def cut_connections(deployment, random):
    random.choice(deployment.proxies).cut()


def freeze_connections(deployment, random):
    proxy = random.choice(deployment.proxies)
    proxy.freeze()
    time.sleep(max(_DURATIONS))
    proxy.cut(only_frozen=True)


def restart_postgres(deployment, random):
    deployment.postgres.stop()
    time.sleep(random.choice(_DURATIONS))
    deployment.postgres.start()


def fill_disk(deployment, random):
    """Fills the server's disk. If it has none of its own, a file size limit fails its writes."""
    if deployment.disk:
        fault = _full(deployment.disk)
    else:
        fault = _unable_to_write(deployment.servers[0].popen.pid)
    with fault:
        time.sleep(random.choice(_DURATIONS[2:]))


@contextlib.contextmanager
def _full(disk):
    with contextlib.suppress(OSError), (disk / "ballast").open("wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(1 << 20))
    yield
    (disk / "ballast").unlink()


@contextlib.contextmanager
def _unable_to_write(pid):
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    yield
    resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


def restore_store(deployment, random):
    """Backs the store up, lets the work go on, and puts the backup back with no server running."""
    store, backup = deployment.store, deployment.lab.folder / "backup"
    store.back_up(backup)
    time.sleep(random.choice(_DURATIONS[1:]))
    for server in deployment.servers:
        server.stop()
    jobs, runs, journals = store.jobs(), store.runs(), store.journals()
    store.restore(backup)
    backup.unlink()
    old_jobs, old_runs = store.jobs(), store.runs()
    deployment.history.restores.append(
        Restore(
            backup=old_jobs,
            discarded={key: row for key, row in jobs.items() if row != old_jobs.get(key)},
            forgotten_runs={key: state for key, state in runs.items() if key not in old_runs},
            changed_journals={job_id for job_id, _ in journals - store.journals() if job_id},
        )
    )


def jump_clock(deployment, random):
    """Puts one server's clock a day ahead, and then back. The schedule must go on."""
    lab, history = deployment.lab, deployment.history
    shift = lab.folder / f"clock-{random.choice(deployment.servers).popen.pid}"
    began = time.time()
    shift.write_text(str(_DAY))
    until(lambda: last_tick(lab) > began + _DAY / 2)
    time.sleep(random.choice(_DURATIONS[1:3]))
    shift.write_text("")
    back = time.time()
    try:
        until(lambda: back < last_tick(lab) < back + _DAY / 2)
    except AssertionError:
        history.breaches.append(("no tick after a clock went back", back))
    history.jumps.append((began, time.time()))


def partition_cluster(deployment, random):
    """Cuts a node off from the other two until they give it up. Programs can still reach it."""
    node, *others = random.sample(deployment.nodes, len(deployment.nodes))
    with node.host.cut_off():
        until(lambda: others[0].nodes_in_reach() == len(others), 120)
        time.sleep(random.choice(_DURATIONS[2:]))
    until(lambda: others[0].nodes_in_reach() == len(deployment.nodes), 180)
    until(node.is_listening, 120)


_ANYWHERE = [
    kill_worker,
    kill_server,
    kill_relay,
    freeze_worker,
    freeze_server,
    kill_broker,
    memory_alarm,
    cut_connections,
    freeze_connections,
    purge_queue,
    fill_queue,
    restore_store,
    jump_clock,
]
ON_A_NODE = [*_ANYWHERE, fill_disk]
ON_A_CLUSTER = [*_ANYWHERE, restart_postgres, partition_cluster]


def shuffled(kinds, random, count):
    """Returns `count` faults in random order. Every kind comes once before any comes again."""
    rounds = [random.sample(kinds, len(kinds)) for _ in range(0, count, len(kinds))]
    return [kind for each in rounds for kind in each][:count]
