"""One function for each fault. It injects the fault, lets it last a while, and undoes it."""

import contextlib
import os
import resource
import signal
import time

# The longest outlasts the heartbeat, the outbox's leases and the database's idle limit.
_DURATIONS = (0.5, 2, 4, 12)


def kill_worker(deployment, random):
    """Kills a worker process, or its supervisor and so both."""
    worker = random.choice(deployment.workers)
    with contextlib.suppress(ProcessLookupError):
        os.kill(random.choice([worker.popen.pid, *worker.descendants()[:1]]), signal.SIGKILL)


def kill_server(deployment, random):
    random.choice(deployment.servers).stop(signal.SIGKILL)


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


def shuffled(deployment, random, count):
    """Returns `count` faults in random order. Every kind comes once before any comes again."""
    kinds = [
        kill_worker,
        kill_server,
        freeze_worker,
        freeze_server,
        kill_broker,
        memory_alarm,
        cut_connections,
        freeze_connections,
        restart_postgres if deployment.postgres else fill_disk,
    ]
    rounds = [random.sample(kinds, len(kinds)) for _ in range(0, count, len(kinds))]
    return [kind for each in rounds for kind in each][:count]
