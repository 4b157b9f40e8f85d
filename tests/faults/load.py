"""Submits a mix of jobs at a steady rate, and remembers which the scheduler confirmed."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from random import Random

import sqlalchemy as sa

from broker_sched import BrokerSchedError, RequestFailed, SubmitUnconfirmed
from tests.faults.store import Store
from tests.support.lab import until

PARENTS = {
    "first": [],
    "side": ["first"],
    **{f"item{n}": ["first"] for n in range(3)},
    "join": ["side", "item0", "item1", "item2"],
}
_BATCHES_A_SECOND = 10
_KEY_OPTIONS = [
    {"debounce": 0.25, "debounce_max": 0.4},
    {"unique": "unstarted"},
    {"unique": "unfinished"},
]


def last_tick(lab, schedule="tick"):
    latest = lab.client.request("schedules.get", {"name": schedule})["last_tick"]
    return datetime.fromisoformat(latest).timestamp() if latest else 0


def _insist(call, *args, **kwargs):
    """Repeats a call until it is confirmed, or refused for good."""
    while True:
        try:
            return call(*args, **kwargs)
        except BrokerSchedError as error:
            if isinstance(error, RequestFailed) and error.code != "unavailable":
                return None
        time.sleep(0.2)


class Load:
    def __init__(self, lab, shop, seed, rate, retries=True):
        self.jobs = {}
        """By id: the job, and the time before its submit."""
        self.runs = []
        self.unconfirmed = set()
        self.rolled_back = set()
        self.bursts = {}
        """By key: its confirmed submits in order, each with the time before it."""
        self.broadcasts = {}
        """By the run's id: the time before its submit."""
        self.functions = {}
        """By the id of a durable function: the time before its submit."""
        self._function_numbers = itertools.count()
        self._shop = shop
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
        kinds = [
            self._submit_jobs,
            self._submit_runs,
            self._submit_bursts,
            self._broadcast,
        ]
        kinds += [self._submit_functions] * max(self._rate // 50, 1)
        with ThreadPoolExecutor(len(kinds) + 1) as pool:
            submitters = [pool.submit(submit, self._lab.new_client()) for submit in kinds]
            submitters.append(pool.submit(self._submit_in_transactions))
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
            (35, {"task": "plain", "args": [random.choice([0, 0, 0.02])]}),
            (20, {"task": "plain.async", "args": [random.choice([0, 0, 0.2])]}),
            (10 if self._retries else 0, {"task": "flaky", "args": [random.randint(1, 3)]}),
            (14, {"task": "plain", "delay": round(random.uniform(0.1, 5), 3)}),
            (3, {"task": "two.at.once", "args": [0.02]}),
            (3, {"task": "twenty.a.second"}),
            (6, {"task": "plain", "fair_key": f"tenant-{random.randint(1, 5)}"}),
            (3, {"task": "fair", "meta": {"tenant": random.randint(1, 5)}}),
            (6, {"task": "batched", "args": [0.02]}),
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

    def _submit_bursts(self, client):
        for number, options in enumerate(itertools.cycle(_KEY_OPTIONS)):
            key = f"document-{number}"
            for version in range(5):
                if self._stop.wait(0.15):
                    return
                job = {"task": "versioned", "args": [key, version], "key": key} | options
                job["id"] = f"{key}-{version}"
                before = time.time()
                try:
                    client.submit_many([job])
                except BrokerSchedError:
                    self.unconfirmed.add(job["id"])
                else:
                    self.bursts.setdefault(key, []).append((job, before))

    def _broadcast(self, client):
        for number in itertools.count():
            if self._stop.wait(2):
                return
            run, before = f"broadcast-{number}", time.time()
            with contextlib.suppress(BrokerSchedError):
                client.request("jobs.broadcast", {"task": "shard", "id": run, "args": [run]})
                self.broadcasts[run] = before

    def _submit_functions(self, client):
        """Each gets two signals, which come early, late or twice."""
        for number in self._function_numbers:
            if self._stop.wait(0.1):
                return
            job = client.job(f"function-{number}")
            self.functions[job.id] = time.time()
            _insist(client.submit, "lasting", id=job.id)
            self._stop.wait(number % 3 * 0.1)
            self.signal(job)

    def signal(self, job):
        for payload in (1, 1, 2):
            _insist(job.signal, "go", payload, signal_id=str(payload))

    def _submit_in_transactions(self):
        for number in itertools.count():
            if self._stop.wait(0.25):
                return
            jobs = [{"task": "plain", "id": f"order-{number}-{line}"} for line in range(2)]
            ids, commits, before = {job["id"] for job in jobs}, bool(number % 5), time.time()
            if not commits:
                self.rolled_back |= ids
            try:
                self._shop.insert(jobs, commits=commits)
            except sa.exc.OperationalError:
                self.unconfirmed |= ids
            else:
                self.jobs |= {job["id"]: (job, before) for job in jobs if commits}
