"""A real PostgreSQL on loopback."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from tests.support.lab import missing, until
from tests.support.ports import free_port


class Postgres:
    def __enter__(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        if not (initdb := debian[-1] if debian else shutil.which("initdb")):
            missing("PostgreSQL is not installed: initdb was not found")
        self._programs = Path(initdb).resolve().parent
        self._folder = Path(tempfile.mkdtemp(prefix="broker-sched-postgres-"))
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(self._folder, self._user)
        self._port = free_port()
        self._run("initdb", "-U", "test", "-A", "trust", "-E", "UTF8", "--locale=C", "-N").wait()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        self._server = self._run("postgres", "-h", "127.0.0.1", "-p", str(self._port), "-k", "")
        until(lambda: _answers(self._url("postgres")))

    def stop(self):
        self._server.send_signal(signal.SIGINT)
        self._server.wait()

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://test:hunter2@127.0.0.1:{self._port}/{name}"

    def _run(self, program, *args):
        command = [self._programs / program, "-D", self._folder / "data", *args]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(command, user=self._user, cwd=self._folder, **quiet)


@contextlib.contextmanager
def pgbouncer(database_url):
    """PgBouncer in transaction mode, with fewer sessions than its clients have. Yields its URL."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        missing("PgBouncer is not installed")
    behind, port = urlsplit(database_url), free_port()
    url = database_url.replace(f":{behind.port}/", f":{port}/")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        (config := Path(folder, "pgbouncer.ini")).write_text(
            f"[databases]\n* = host=127.0.0.1 port={behind.port} user={behind.username}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
        )
        user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        process = subprocess.Popen([program, "--quiet", config], user=user)
        try:
            until(lambda: _answers(url))
            yield url
        finally:
            process.kill()
            process.wait()


def _answers(url):
    try:
        psycopg.connect(url).close()
    except psycopg.OperationalError:
        return False
    return True
