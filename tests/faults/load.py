"""Submits a mix of jobs at a steady rate, and remembers which the scheduler confirmed."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from random import Random

from broker_sched import BrokerSchedError, SubmitUnconfirmed
from tests.faults.store import Store
from tests.support.lab import until

PARENTS = {
    "first": [],
    "side": ["first"],
    **{f"item{n}": ["first"] for n in range(3)},
    "join": ["side", "item0", "item1", "item2"],
}
_BATCHES_A_SECOND = 10


def last_tick(lab, schedule="tick"):
    latest = lab.client.request("schedules.get", {"name": schedule})["last_tick"]
    return datetime.fromisoformat(latest).timestamp() if latest else 0


class Load:
    def __init__(self, lab, seed, rate, retries=True):
        self.jobs = {}
        """By id: the job, and the time before its submit."""
        self.runs = []
        self.unconfirmed = set()
        self._lab = lab
        self._random = Random(seed)
        self._rate = rate
        self._retries = retries
        self._stop = threading.Event()

    @contextlib.contextmanager
    def running(self):
        ticks = {"cron": "* * * * * *", "misfire": "catch_up", "max_catch_up": 1000}
        self._lab.client.request("schedules.put", {"name": "tick", "job": {"task": "tick"}} | ticks)
        self.began = time.time()
        with ThreadPoolExecutor(2) as pool:
            submitters = [
                pool.submit(f, self._lab.new_client())
                for f in (self._submit_jobs, self._submit_runs)
            ]
            try:
                yield self
            finally:
                self._stop.set()
            for submitter in submitters:
                submitter.result()
        self.ended = time.time()
        # A pause drops the ticks that are overdue, and after a fault the clock may be behind.
        until(lambda: last_tick(self._lab) >= self.ended - 1, 120)
        left = Store(self._lab.settings["database_url"]).leftovers
        until(lambda: "schedule tick" not in left().get("unfinished continuation", ()), 120)
        self._lab.client.request("schedules.pause", {"name": "tick"})

    def _submit_jobs(self, client):
        numbers = itertools.count()
        while not self._stop.wait(1 / _BATCHES_A_SECOND):
            batch = [
                self._random_job(next(numbers)) for _ in range(self._rate // _BATCHES_A_SECOND)
            ]
            before, unconfirmed = time.time(), set()
            try:
                client.submit_many(batch)
            except BrokerSchedError as error:
                is_known = isinstance(error, SubmitUnconfirmed)
                unconfirmed = set(error.ids if is_known else [job["id"] for job in batch])
            self.unconfirmed |= unconfirmed
            self.jobs |= {job["id"]: (job, before) for job in batch if job["id"] not in unconfirmed}

    def _random_job(self, number):
        random = self._random
        weighted = [
            (50, {"task": "plain", "args": [random.choice([0, 0, 0.02])]}),
            (20, {"task": "plain.async", "args": [random.choice([0, 0, 0.2])]}),
            (10 if self._retries else 0, {"task": "flaky", "args": [random.randint(1, 3)]}),
            (14, {"task": "plain", "delay": round(random.uniform(0.1, 5), 3)}),
            (3, {"task": "two.at.once", "args": [0.02]}),
            (3, {"task": "twenty.a.second"}),
        ]
        weights, jobs = zip(*weighted, strict=True)
        job = random.choices(jobs, weights)[0]
        return job | {"id": f"job-{number}", "priority": random.randint(1, 10)}

    def _submit_runs(self, client):
        for number in itertools.count():
            run = f"run-{number}"
            if self._stop.wait(0.5):
                return
            steps = {name: {"after": PARENTS.get(name)} for name in ("first", "side")}
            steps["item"] = {"after": ["first"], "for_each": [0, 1, 2]}
            steps["join"] = {"after": ["side"], "args": [{"$result": "item"}]}
            for name, step in steps.items():
                step.update(task="step", kwargs={"run": run, "name": name})
            with contextlib.suppress(BrokerSchedError):
                client.submit_run({"name": "diamond", "steps": steps}, id=run)
                self.runs.append(run)
