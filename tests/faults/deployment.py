"""The processes of one run, and what a service manager would do for them."""

import os
import subprocess

from broker_sched import BrokerSchedError
from tests.faults.history import History
from tests.faults.shop import Shop
from tests.faults.store import Store
from tests.support.lab import until
from tests.support.proxy import Proxy

WORKERS = 3


class Deployment:
    def __init__(self, lab, nodes, postgres=None):
        """With PostgreSQL there are two servers, and with several nodes the queues are quorum."""
        self.lab = lab
        self.nodes = nodes
        self.postgres = postgres
        self.proxies = [lab.enter_context(Proxy(node.url)) for node in nodes]
        self.disk = None if postgres else _small_disk(lab)
        database = f"sqlite:///{self.disk or lab.folder}/jobs.db"
        lab.settings |= {
            "url": self._urls(0),
            "queue_type": "quorum" if len(nodes) > 1 else "classic",
            "database_url": postgres.new_database() if postgres else database,
            "log_level": "info",
        }
        self.store = Store(lab.settings["database_url"])
        self.history = History()
        shop = postgres.new_database() if postgres else f"sqlite:///{lab.folder}/shop.db"
        self.shop = Shop(lab, shop)
        self._started = []
        self.servers = [None] * (2 if postgres else 1)
        self.workers = [None] * WORKERS
        self.relays = [None] * len(self.servers)
        self.restart_dead()
        for process in self.processes:
            process.says("is ready", seconds=120)

    @property
    def processes(self):
        return self.relays + self.workers + self.servers

    def restart_dead(self):
        self._start_missing(self.servers, "server", "shifted_clock:app")
        self._start_missing(self.workers, "worker", "ledgered:app")
        self._start_missing(self.relays, "outbox", "relay", self.shop.url)

    def _start_missing(self, processes, *command):
        for index, process in enumerate(processes):
            if process is None or process.popen.poll() is not None:
                processes[index] = self.lab.start(*command, url=self._urls(index))
                self._started.append(processes[index])

    def crashes(self):
        """Yields the end of the log of each process that exited by itself after it was ready."""
        for process in self._started:
            output, code = process.output, process.popen.poll()
            if "exited with code" in output or ("is ready" in output and (code or 0) > 0):
                yield output[-300:]

    def until_recovered(self):
        """Waits until every process is ready, and a new job has been through store and queue.

        The job's delay sends it through the store, and its low priority behind the backlog.
        """

        def has_recovered():
            self.restart_dead()
            try:
                self.lab.client.submit("plain", delay=0.05, priority=1).result(10)
            except BrokerSchedError:
                return False
            return all("is ready" in process.output for process in self.processes)

        until(has_recovered, 300)

    def _urls(self, first):
        urls = [f"{proxy.url}?heartbeat=3" for proxy in self.proxies]
        first %= len(urls)  # Each process prefers another node.
        return ",".join(urls[first:] + urls[:first])


def _small_disk(lab):
    """Mounts a file system that is small enough to fill. Returns None if we may not mount."""
    folder = lab.folder / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=300m", "tmpfs", folder]
    if os.geteuid() or subprocess.run(mount, capture_output=True).returncode:
        return None
    lab.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
    return folder
