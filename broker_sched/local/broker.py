"""A private RabbitMQ node: loopback only, its own ports, all its data in one folder."""

import contextlib
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import filelock

from broker_sched.local.install import DEFAULT_VERSION, rabbitmq_folders
from broker_sched.model.errors import ConfigError
from broker_sched.processes import kill_group
from broker_sched.settings import BROKER_LOCK, URL_FILE

_USER = "sched"
_BOOT_TIMEOUT = 120
_STOP_TIMEOUT = 60

# Stops the node when its standard input ends, which also happens if we are killed. Starting epmd
# here keeps Erlang from leaving one behind as a daemon.
_LAUNCHER = """
exec 3<&0
epmd & mapper=$!
rabbitmq-server & node=$!
(read line <&3; kill $node) & watcher=$!
wait $node
kill $mapper $watcher 2>/dev/null
wait
"""


class LocalBroker:
    def __init__(
        self,
        folder: Path,
        version: str = DEFAULT_VERSION,
        config: str = "",
        variables: Mapping[str, str] = {},
    ) -> None:
        self.url = ""
        self._folder = folder
        self._home = folder / "rabbitmq"
        self._port = 0
        self._version = version
        self._config = config
        self._variables = variables
        self._lock = filelock.FileLock(folder / BROKER_LOCK, timeout=1, thread_local=False)
        self._environment: dict[str, str] = {}
        self._launcher: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise ConfigError(f"a private broker is already running in {self._folder}") from None
        try:
            (self._folder / URL_FILE).unlink(missing_ok=True)
            self._port = self._configure()
            with (self._home / "output.log").open("wb") as output:
                self._launcher = subprocess.Popen(
                    ["/bin/sh", "-c", _LAUNCHER],
                    env=self._environment,
                    cwd=self._home,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            self._await_boot(self._launcher)
            (self._folder / URL_FILE).touch(mode=0o600)
            (self._folder / URL_FILE).write_text(self.url + "\n")
        except BaseException:
            self.kill()  # It has taken no job yet, and a booting node ignores SIGTERM.
            raise

    @property
    def has_died(self) -> bool:
        return self._launcher is not None and self._launcher.poll() is not None

    def stop(self) -> None:
        """Stops the node gracefully, so that it writes its queues to disk."""
        try:
            if self._launcher is not None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._launcher.communicate(b"\n", timeout=_STOP_TIMEOUT)
        finally:
            self.kill()

    def kill(self) -> None:
        launcher, self._launcher = self._launcher, None
        if launcher is not None:
            kill_group(launcher)
            launcher.wait()
            if launcher.stdin is not None:
                launcher.stdin.close()
            # The node takes a moment to die, and the next start wants its port.
            deadline = time.monotonic() + _STOP_TIMEOUT
            while _is_listening(self._port) and time.monotonic() < deadline:
                time.sleep(0.02)
        (self._folder / URL_FILE).unlink(missing_ok=True)
        self._lock.release()

    def rabbitmqctl(self, *args: str) -> str:
        return subprocess.check_output(["rabbitmqctl", *args], env=self._environment, text=True)

    def _configure(self) -> int:
        """Writes the node's files, prepares its environment, and returns its AMQP port."""
        # The password and the port outlast a restart, so that other programs can keep the URL.
        password = self._read_or_create("password", secrets.token_hex(16))
        last_port = int(self._read_or_create("port", "0"))
        port, node_port, epmd_port = free_ports(last_port, 0, 0)
        (self._home / "port").write_text(str(port))
        self.url = f"amqp://{_USER}:{password}@127.0.0.1:{port}/%2F"
        (self._home / "enabled_plugins").write_text("[].\n")
        (self._home / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{port}\n"
            "distribution.listener.interface = 127.0.0.1\n"
            f"default_user = {_USER}\n"
            f"default_pass = {password}\n"
            f"{self._config}\n"
        )
        folders = [*map(str, rabbitmq_folders(self._version)), os.environ.get("PATH", os.defpath)]
        self._environment = {
            "PATH": os.pathsep.join(folders),
            "HOME": str(self._home),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(epmd_port),
            "RABBITMQ_NODENAME": "broker-sched@localhost",
            "RABBITMQ_DIST_PORT": str(node_port),
            "RABBITMQ_CONF_ENV_FILE": str(self._home / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self._home / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self._home / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self._home / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self._home / "data"),
            "RABBITMQ_LOG_BASE": str(self._home / "log"),
            # It shares the machine with the workers, so its schedulers must not spin when idle.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
            **self._variables,
        }
        return port

    def _read_or_create(self, name: str, initial: str) -> str:
        path = self._home / name
        if not path.exists():
            path.write_text(initial)
        return path.read_text()

    def _await_boot(self, launcher: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + _BOOT_TIMEOUT
        while launcher.poll() is None and time.monotonic() < deadline:
            if _is_listening(self._port):  # Listening is the last step of a node's boot.
                return
            time.sleep(0.1)
        output = (self._home / "output.log").read_text(errors="replace")
        raise ConfigError(f"the private RabbitMQ did not start:\n{output[-2000:]}")


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_ports(*preferred: int) -> list[int]:
    """Returns distinct free ports: each preferred one, or another if it is 0 or taken."""
    with contextlib.ExitStack() as stack:
        ports = []
        for port in preferred:
            probe = stack.enter_context(socket.socket())
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                probe.bind(("127.0.0.1", 0))
            ports.append(probe.getsockname()[1])
        return ports
