"""One random history, and what must hold during it and after it."""

import collections
import functools
import random

import sqlalchemy as sa

from broker_sched import RequestFailed
from broker_sched.engine import bulk, cancel, follow_up, rescue, timers
from broker_sched.engine.record import record
from broker_sched.engine.schedules import definitions
from broker_sched.engine.workflows import preparing, runs
from broker_sched.model import codec, workflow
from broker_sched.model.job import Job, needs_admission
from broker_sched.model.schedule import Schedule
from broker_sched.model.states import FINAL_STATES
from broker_sched.model.times import iso_time
from broker_sched.model.workflow import Step, WorkflowData
from broker_sched.protocol.headers import SUBMITTED
from broker_sched.protocol.message import persistent
from broker_sched.protocol.requests import PickJob
from broker_sched.server.services import tracker_records
from broker_sched.store import schema
from broker_sched.store.queries import lost_jobs, stuck
from broker_sched.store.queries.timers import next_due
from tests.simulation.fleet import PERMITS, TASKS, Fleet
from tests.simulation.servers import NAMES, Crash

START = 1_700_000_000.0
_MOST_ROUNDS = 3000


class History:
    def __init__(self, servers, seed):
        self._servers = servers
        self._chance = chance = random.Random(seed)
        self._fleet = Fleet(chance, servers.observers)
        self._fleet.now = START
        self._budget = {
            "slice_rows": chance.choice([1, 2, 250]),
            "rows": chance.choice([1, 20, 2000]),
        }
        self._repeats_jobs = chance.random() < 0.3
        self._drops_jobs = chance.random() < 0.2
        self._has_dropped = False
        self._has_faults = True
        self._flows = {}
        self._job_ids = []
        self._ended_by_server = set()
        self._starts = collections.Counter()
        self._has_schedule = False

    def play(self):
        self._servers.empty()
        for _ in range(self._chance.randint(10, 45)):
            self._step()
        self._has_faults = False
        if self._has_schedule:
            self._serve([(definitions.set_paused, "s", True)])
        self._settle()
        if self._has_dropped:
            while self._rescue():
                self._settle()
        if self._has_schedule:
            self._serve([(definitions.remove, "s")])
            self._settle()
        self._check_end()

    # What may happen

    def _step(self):
        chance, fleet = self._chance, self._fleet
        luck = chance.random()
        if luck < 0.12:
            self._submit_job()
        elif luck < 0.45:
            self._work()
        elif luck < 0.49:
            fleet.now += chance.choice([1, 3, 7, 7, 40, -5])
        elif luck < 0.53 and fleet.queue and self._drops_jobs:
            fleet.queue.pop(chance.randrange(len(fleet.queue)))
            self._has_dropped = True
        elif luck < 0.56 and fleet.queue and self._repeats_jobs:
            fleet.queue.append(chance.choice(fleet.queue))
        else:
            self._serve([self._any_call() for _ in range(self._servers.count)])
            self._check_store()

    def _job_fields(self):
        chance = self._chance
        fields = {"task": chance.choice(["plain", *TASKS]), "priority": chance.choice([2, 4, 8])}
        if chance.random() < 0.2:
            fields["delay"] = chance.choice([0, 2, 30])
        if chance.random() < 0.1:
            fields["expires_at"] = iso_time(self._fleet.now + chance.choice([1, 10]))
        return fields

    def _submit_job(self):
        job_id = f"j{len(self._job_ids)}"
        self._job_ids.append(job_id)
        job = Job(id=job_id, key=self._chance.choice([None, None, "k"]), **self._job_fields())
        is_direct = needs_admission(job) and self._chance.random() < 0.5
        headers = {SUBMITTED: int(self._fleet.now * 1000)}
        exchange = NAMES.admit if is_direct else NAMES.jobs
        self._fleet.publish(persistent(exchange, "default", codec.encode(job), headers=headers))

    def _new_flow(self):
        chance, steps = self._chance, {}
        for name in "abcdef"[: chance.randint(1, 6)]:
            after = chance.sample(list(steps), min(len(steps), chance.randint(0, 2)))
            when = (
                chance.choice(["succeeded", "succeeded", "always", "failed"])
                if after
                else "succeeded"
            )
            fan_out = {}
            if chance.random() < 0.3:
                items = list(range(chance.choice([0, 2, 4])))
                fan_out = {"for_each": items, "max_parallel": chance.choice([None, 1, 2])}
            steps[name] = Step(after=after, when=when, **fan_out, **self._job_fields())
        run_id = f"r{len(self._flows)}"
        self._flows[run_id] = WorkflowData("w", steps, id=run_id)
        return preparing.plan(self._flows[run_id], self._budget["slice_rows"])

    def _any_call(self):
        chance = self._chance
        luck = chance.random()
        if luck < 0.1 and len(self._flows) < 2:
            return runs.submit, self._new_flow()
        if luck < 0.13 and not self._has_schedule:
            overlap = chance.choice(["allow", "skip", "queue", "replace"])
            job = Job(chance.choice(list(TASKS)))
            return definitions.put, [Schedule("s", every=20, overlap=overlap, job=job)]
        if luck < 0.23 and (job_id := self._any_job_id()):
            return chance.choice([cancel.cancel_job, cancel.cancel_job, bulk.replay_job]), PickJob(
                job_id
            )
        if luck < 0.29 and self._flows:
            return chance.choice([cancel.cancel_run, runs.resume]), chance.choice(list(self._flows))
        return self._routine_call()

    def _any_job_id(self):
        steps = [
            workflow.job_id(run_id, name, item)
            for run_id, flow in self._flows.items()
            for name, step in flow.steps.items()
            for item in (None, *(step.for_each or ())[:2])
        ]
        return self._chance.choice([*self._job_ids, *steps, None])

    def _routine_call(self):
        chance, waiting = self._chance, self._fleet.for_tracker
        luck = chance.random()
        if luck < 0.6 and waiting:
            chance.shuffle(waiting)
            count = chance.randint(1, 5)
            batch, waiting[:count] = waiting[:count], []
            return record, batch
        return (follow_up.resume,) if luck < 0.85 else (timers.run_due, self._fleet.now - 30)

    def _work(self):
        fleet = self._fleet
        if fleet.running and (not fleet.queue or self._chance.random() < 0.5):
            fleet.finish()
        elif fleet.queue and (delivery := fleet.take()):
            self._check_start(delivery)

    # Transactions

    def _serve(self, calls):
        """Runs the calls side by side. Each is an engine function with its arguments."""
        fates = [self._chance.random() if self._has_faults else 1 for _ in calls]
        pairs = list(zip(calls, fates, strict=True))
        done = self._servers.at_once([functools.partial(self._commit, *pair) for pair in pairs])
        for ((decide, *args), fate), (_, work) in zip(pairs, done, strict=True):
            if decide is record and fate < 0.25:  # It died before its commit, or before its ack.
                self._fleet.for_tracker += args[0]
            if work is not None:
                self._has_schedule |= decide is definitions.put
                self._ended_by_server.update(work.finished_ids)
                for message in work.messages:
                    self._fleet.publish(message)
        return [result for result, _ in done]

    def _commit(self, call, fate):
        decide, *args = call
        if decide is record:
            args = [[each for arrival in args[0] for each in _records(arrival)]]
        try:
            return self._servers.commit(
                decide, args, now=self._fleet.now, budget=self._budget, crashes=fate < 0.1
            )
        except (Crash, RequestFailed):
            return None, None

    def _settle(self):
        """Lets everything run until nothing is on its way, and no timer is set."""
        fleet = self._fleet
        for _ in range(_MOST_ROUNDS):
            while fleet.queue or fleet.running:
                self._work()
            if fleet.for_tracker:
                self._serve([self._routine_call() for _ in range(self._servers.count)])
            elif not any(self._serve([(follow_up.resume,)] * self._servers.count)):
                if (due := self._servers.read(next_due)) == float("inf"):
                    return
                fleet.now = max(fleet.now, due)
                self._serve([(timers.run_due, fleet.now - 30)] * self._servers.count)
        raise AssertionError("the history does not come to an end")

    def _rescue(self):
        """Does what a rescuer would with proof that the queue is empty. Returns its repairs."""
        count = 0
        for check in rescue.CHECKS:
            if found := self._servers.read(check.find):
                count += self._serve([(check.mend, found)])[0]
        if unheld := {job.seq: progress for job, progress in self._servers.read(lost_jobs.running)}:
            count += self._serve([(rescue.requeue_unheld, unheld, ())])[0]
        if not (self._fleet.queue or self._fleet.for_tracker) and (lost := self._lost_jobs()):
            wiped_at = self._chance.choice([0, float("inf")])
            count += self._serve([(rescue.settle_lost, lost, (), wiped_at)])[0].total()
        return count

    def _lost_jobs(self):
        find = functools.partial(
            lost_jobs.overdue_in_queues,
            queues=["default"],
            now=1e12,
            retry_grace=0,
            wiped_at=0,
            most=99,
        )
        return self._servers.read(find).get("default")

    # What must hold

    def _check_start(self, delivery):
        headers = delivery.job_headers
        attempt = delivery.id, headers.generation, headers.attempt, headers.restarts
        self._starts[attempt] += 1
        if not self._repeats_jobs:
            assert self._starts[attempt] == 1, f"{attempt} was released twice"
        if flow := self._flows.get(headers.run):
            for parent in flow.steps[delivery.id.split("/")[1]].after:
                parent_id = workflow.job_id(flow.id, parent)
                ended = self._ended_by_server | {job_id for job_id, _ in self._fleet.final}
                assert parent_id in ended, f"{delivery.id} started before {parent_id} ended"

    def _check_store(self):
        def check(connection):
            by_key = sa.select(schema.slots.c.key, sa.func.count()).group_by(schema.slots.c.key)
            for key, taken in connection.execute(by_key):
                assert taken <= PERMITS[key], f"{taken} permits of {key} are taken"
            if self._chance.random() < 0.3:
                assert not stuck.idle_runs(connection), "the rescuer would end a healthy run"

        self._servers.read(check)

    def _check_end(self):
        def check(connection):
            for table in (schema.jobs, schema.runs):
                rows = connection.execute(sa.select(table.c.id, table.c.state))
                unfinished = [tuple(row) for row in rows if row.state not in FINAL_STATES]
                assert not unfinished, f"{table.name} are not final: {unfinished}"
            for table in (schema.slots, schema.continuations, schema.set_aside, schema.ticks):
                left = connection.execute(table.select()).all()
                assert not left, f"{table.name} are left: {left}"
            for each in rescue.CHECKS:
                assert not each.find(connection), f"the rescuer finds {each.repair}"

        self._servers.read(check)
        assert not self._lost_jobs(), "the rescuer finds a lost job"


def _records(arrival):
    if arrival.exchange == NAMES.dead:
        return tracker_records.from_dead_letter(arrival, NAMES)
    return tracker_records.from_copy_or_events(arrival, NAMES)


def play(servers, seeds):
    for seed in seeds:
        try:
            History(servers, seed).play()
        except Exception as error:
            error.add_note(f"in the history with seed {seed}")
            raise
