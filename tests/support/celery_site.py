"""A lab in which `tests/apps/celery_shop.py` runs, on Celery's worker or on ours."""

import json
import os
import sys

from broker_sched.local.scratch import new_namespace
from tests.support.lab import ROOT, Lab, Process, bare_channel


class Site(Lab):
    def __init__(self, url, folder, namespace, backend):
        folder.mkdir(exist_ok=True)
        super().__init__(url, folder, namespace, removes_namespace=False)
        self.name = new_namespace("shop")
        self.queue = f"{self.name}.main"
        self.variables |= {"SHOP_SITE": self.name, "SHOP_BACKEND": backend, "C_FORCE_ROOT": "1"}
        self.settings["unknown_task_timeout"] = 0
        self.callback(self._remove_queues)

    def env(self, **settings):
        env = super().env(**settings)
        return env | {"PYTHONPATH": f"{env['PYTHONPATH']}{os.pathsep}{ROOT / 'plugins/celery'}"}

    def configure(self, **celery_settings):
        self.variables["SHOP_SETTINGS"] = json.dumps(celery_settings)

    def spawn(self, *args):
        process = Process.spawn([sys.executable, *args], self.folder, self.env(), self.new_log())
        self.callback(process.close)
        return process

    def celery_worker(self, concurrency=8):
        command = "-m celery -A celery_shop worker --without-mingle --without-gossip -l info -c"
        return self.spawn(*command.split(), str(concurrency))

    def our_worker(self, *args):
        return self.start("worker", "celery_adopted:app", *args)

    def our_server(self):
        return self.start("server", "celery_adopted:app")

    def python(self, code):
        """Runs code as a Celery producer, and returns the value of its last line."""
        *lines, last = code.strip().splitlines()
        script = ["from celery_programs import *", *map(str.strip, lines)]
        script += [f"print(json.dumps({last.strip()}), flush=True)", "os._exit(0)"]
        done = self.run(sys.executable, "-c", "\n".join(script))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def jobs(self, celery_id=None, **filters):
        if celery_id is not None:
            filters["meta"] = {"celery_id": celery_id}
        return self.client.request("jobs.list", filters | {"limit": 1000})["jobs"]

    def _remove_queues(self):
        with bare_channel(self.url) as channel:
            for name in (f"{self.name}.{each}" for each in ("main", "feeds", "all", "topics")):
                channel.queue_delete(name)
                channel.queue_delete(self.names.queue(name))
                channel.exchange_delete(name)
            channel.queue_delete(self.names.queue("shop.beat"))
