"""The processes of one run, and what a service manager would do for them."""

import contextlib
import os
import subprocess

from broker_sched import BrokerSchedError
from tests.support.lab import until
from tests.support.proxy import Proxy

WORKERS = 3


class Deployment:
    def __init__(self, lab, nodes, postgres=None):
        """With PostgreSQL there are two servers, and with several nodes the queues are quorum."""
        self.lab, self.nodes, self.postgres = lab, nodes, postgres
        self.proxies = [lab.enter_context(Proxy(node.url)) for node in nodes]
        self.disk = None if postgres else _small_disk(lab)
        database = f"sqlite:///{self.disk or lab.folder}/jobs.db"
        lab.settings |= {
            "url": self._urls(0),
            "queue_type": "quorum" if nodes[1:] else "classic",
            "database_url": postgres.new_database() if postgres else database,
            "log_level": "info",
        }
        self._started = []
        self.servers = [None] * (2 if postgres else 1)
        self.workers = [None] * WORKERS
        self.revive()
        for process in self.servers + self.workers:
            process.says("is ready", seconds=120)

    def revive(self):
        for seats, command in (
            (self.servers, ["server"]),
            (self.workers, ["worker", "ledgered:app"]),
        ):
            for index, process in enumerate(seats):
                if process is None or process.popen.poll() is not None:
                    seats[index] = self.lab.start(*command, url=self._urls(index))
                    self._started.append(seats[index])

    def crashes(self):
        """The last words of each process that ended by itself once it was ready."""
        for process in self._started:
            output, code = process.output, process.popen.poll()
            if "exited with code" in output or ("is ready" in output and (code or 0) > 0):
                yield output[-300:]

    def until_recovered(self):
        """Until all are up, and a job has got from the store past the backlog to a worker."""

        def is_well():
            self.revive()
            with contextlib.suppress(BrokerSchedError):
                return self.lab.client.submit("plain", delay=0.05, priority=1).result(10) and all(
                    "is ready" in process.output for process in self.servers + self.workers
                )

        until(is_well, 300)

    def _urls(self, first):
        urls = [f"{proxy.url}?heartbeat=3" for proxy in self.proxies]
        return ",".join(urls[first % len(urls) :] + urls[: first % len(urls)])


def _small_disk(lab):
    """A file system that can be filled, if we may mount one."""
    (folder := lab.folder / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=300m", "tmpfs", folder]
    if os.geteuid() or subprocess.run(mount, capture_output=True).returncode:
        return None
    lab.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
    return folder
