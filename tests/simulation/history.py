"""One random history, and what must hold during it and after it."""

import collections
import functools
import random

import sqlalchemy as sa

from broker_sched import RequestFailed
from broker_sched.engine import (
    broadcasts,
    bulk,
    cancel,
    follow_up,
    journals,
    rescue,
    timers,
    waits,
    workers,
)
from broker_sched.engine.record import record
from broker_sched.engine.schedules import definitions
from broker_sched.engine.workflows import preparing, runs
from broker_sched.model import codec, workflow
from broker_sched.model.job import Job, needs_admission
from broker_sched.model.journal import Answer
from broker_sched.model.outcome import CANCELLED, Outcome
from broker_sched.model.schedule import Schedule
from broker_sched.model.states import FINAL_STATES
from broker_sched.model.times import iso_time
from broker_sched.model.workflow import Step, WorkflowData
from broker_sched.protocol.fleet import LOST_AFTER
from broker_sched.protocol.headers import SUBMITTED
from broker_sched.protocol.message import persistent
from broker_sched.protocol.requests import PickJob, SignalJob
from broker_sched.server.services import tracker_records
from broker_sched.store import schema
from broker_sched.store.queries import job_status, lost_jobs, shards, stuck
from broker_sched.store.queries.timers import next_due
from tests.simulation.durable import Functions
from tests.simulation.fleet import PERMITS, TASKS, Fleet
from tests.simulation.servers import NAMES, Crash

START = 1_700_000_000.0
_MOST_ROUNDS = 3000
_KEY_OPTIONS = [
    {},
    {"unique": "unfinished"},
    {"unique": "unstarted"},
    {"debounce": 2, "debounce_max": 5, "delay": None},
]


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
        self._has_lost_a_holder = False
        self._has_faults = True
        self._flows = {}
        self._job_ids = []
        self._ended_by_server = set()
        self._starts = collections.Counter()
        self._has_schedule = False
        self._functions = Functions(self._fleet, chance)
        self._stretches = {}
        self._redelivered = set()
        self._has_shards = False
        self._signals = 0

    def play(self):
        self._servers.empty()
        for _ in range(self._chance.randint(10, 70)):
            self._step()
        self._has_faults = False
        if self._has_schedule:
            self._serve([(definitions.set_paused, "s", True)])
        self._settle()
        while self._rescue_shards() or (self._needs_rescuer() and self._rescue()):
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
        elif 0.56 <= luck < 0.57:
            fleet.lose_worker()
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
        if chance.random() < 0.3:
            fields["fair_key"] = chance.choice("ab")
        return fields

    def _submit_job(self):
        job_id = f"j{len(self._job_ids)}"
        self._job_ids.append(job_id)
        fields = self._job_fields()
        if self._chance.random() < 0.5:
            fields |= {"key": "k"} | self._chance.choice(_KEY_OPTIONS)
        job = Job(id=job_id, **fields)
        is_from_outbox = self._chance.random() < 0.2
        is_direct = is_from_outbox or (needs_admission(job) and self._chance.random() < 0.5)
        headers = {SUBMITTED: int(self._fleet.now * 1000)}
        exchange = NAMES.admit if is_direct else NAMES.jobs
        for _ in range(2 if is_from_outbox else 1):  # Its relay died before it deleted the row.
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

    def _new_broadcast(self):
        job = Job(id=f"r{len(self._flows)}", **self._job_fields() | {"fair_key": None})
        plan = broadcasts.plan(job, self._fleet.heartbeats())
        self._flows[job.id] = plan.data
        self._has_shards = True
        return plan

    def _any_call(self):
        chance = self._chance
        luck = chance.random()
        if luck < 0.1 and len(self._flows) < 2:
            return runs.submit, self._new_flow() if luck < 0.07 else self._new_broadcast()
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
        if 0.86 < luck <= 0.93 and (job_id := self._any_job_id()):
            return waits.signal, SignalJob(job_id, name="go")
        if luck > 0.93:
            return self._heartbeat_call()
        return self._routine_call()

    def _heartbeat_call(self):
        beats = [(beat, self._fleet.now) for beat in self._fleet.heartbeats()]
        return workers.record_heartbeats, beats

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
            delivery = self._chance.choice(fleet.running)
            if delivery.stretch is None:
                fleet.finish(delivery)
            else:
                self._move_function_on(delivery)
        elif fleet.queue and (delivery := fleet.take()):
            self._check_start(delivery)

    def _move_function_on(self, delivery):
        fleet, luck = self._fleet, self._chance.random()
        if luck < 0.04:  # It fails outside its steps, or is handed back.
            fleet.finish(delivery)
        elif luck < 0.1 and delivery not in self._redelivered:
            self._redeliver(delivery)
            if luck < 0.07:  # Its worker has died. Else that is frozen or cut off, and goes on.
                fleet.running.remove(delivery)
        elif luck < 0.12 and delivery not in self._redelivered:
            fleet.lose_unstored(delivery)
            self._has_lost_a_holder = True
        elif delivery not in self._stretches:
            self._claim(delivery)
        else:
            if luck < 0.5:
                fleet.apply_notices(delivery)
            if outcome := self._stretches[delivery].advance():
                fleet.settle(delivery, outcome)
                if luck < 0.25 and delivery not in self._redelivered:  # It died before its ack.
                    self._redeliver(delivery)

    def _redeliver(self, delivery):
        self._redelivered.add(delivery)
        self._fleet.redeliver(delivery)

    def _claim(self, delivery):
        claims = [self._functions.claim(delivery)]
        (grant,) = self._surely(journals.claim, claims, is_caught_up=False)
        if grant.answer is Answer.UNSURE:
            arrivals, self._fleet.for_tracker = self._fleet.for_tracker, []
            self._surely(record, [each for arrival in arrivals for each in _records(arrival)])
            (grant,) = self._surely(journals.claim, claims, is_caught_up=True)
        if grant.answer is Answer.GRANTED:
            delivery.stretch.note_claimed()
            self._stretches[delivery] = self._functions.begin(delivery, grant)
            if self._chance.random() < 0.5:
                self._fleet.add(delivery, delivery.running_event(), [])
        else:
            is_stale = grant.answer is Answer.STALE
            self._fleet.settle(delivery, Outcome(is_stale=True) if is_stale else CANCELLED)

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
                # A shard that its worker has dropped keeps its permits if its run is resumed first.
                self._has_dropped |= self._has_shards and decide in (runs.resume, bulk.replay_job)
                self._signals += decide is waits.signal
                self._after_commit(work)
        return [result for result, _ in done]

    def _surely(self, decide, *args, **kwargs):
        """Runs an engine function alone, and with no crash."""
        call = functools.wraps(decide)(functools.partial(decide, **kwargs))
        result, work = self._servers.commit(call, args, now=self._fleet.now, budget=self._budget)
        self._after_commit(work)
        return result

    def _after_commit(self, work):
        self._ended_by_server.update(work.finished_ids)
        for message in work.messages:
            self._fleet.publish(message)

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

    def _needs_rescuer(self):
        return self._has_dropped or self._has_lost_a_holder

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
            repairs = self._serve([(rescue.settle_lost, lost, (), wiped_at)])[0]
            assert self._has_dropped or not repairs[rescue.Repair.LOST_JOB], "a function is lost"
            count += repairs.total()
        return count

    def _rescue_shards(self):
        """Does what a rescuer would once a dead worker counts as lost. Returns its repairs."""
        self._fleet.now += 100 + LOST_AFTER  # Also past any retry's time.
        self._serve([self._heartbeat_call()])
        self._settle()
        found = self._servers.read(functools.partial(shards.stranded, now=self._fleet.now))
        ended = self._serve([(broadcasts.end_orphaned, found.orphaned)])[0]
        return ended + self._serve([(broadcasts.resend_undelivered, found.undelivered)])[0]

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
        if not self._repeats_jobs and delivery.stretch is None:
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
            missing = job_status.finished(connection, self._job_ids).missing
            assert not missing, f"these submits lead to no job: {missing}"
            for table in (schema.slots, schema.continuations, schema.set_aside, schema.ticks):
                left = connection.execute(table.select()).all()
                assert not left, f"{table.name} are left: {left}"
            entries = schema.journal_entries
            taken = entries.select().where(
                entries.c.kind == "signal", entries.c.state == "succeeded"
            )
            kept = [*connection.execute(taken), *connection.execute(schema.signals.select())]
            assert len(kept) == self._signals, "a signal is lost or doubled"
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
