"""A real Redis on loopback, as Celery's result backend."""

import contextlib
import subprocess

from broker_sched.local.install import installed
from tests.support.lab import missing, until
from tests.support.ports import free_port, is_listening


@contextlib.contextmanager
def redis_url():
    try:
        program = installed("Redis", "redis-server", "8") / "bin/redis-server"
    except Exception as error:  # rattler's exceptions have no common base.
        missing(f"Redis could not be downloaded from conda-forge: {error}")
    port = free_port()
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            until(lambda: is_listening(port))
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.kill()
