"""Compares the store with the ledger, after a run."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from broker_sched.protocol.fleet import LOST_AFTER
from tests.faults import durable_checks, flow_checks, losses
from tests.faults.load import PARENTS

# A job writes its start to the ledger a moment after it got its permit.
_LEDGER_DELAY = 0.05
# A tick that is still unfired when a clock jumps counts as missed by a day.
_TICK_DELAY = 2


@dataclass
class Execution:
    job: str
    task: str
    attempt: int
    label: object
    start: float
    end: float = math.inf


@dataclass
class Verdict:
    figures: Counter = field(default_factory=Counter)
    breaches: dict = field(default_factory=lambda: defaultdict(list))

    def breach(self, what, examples):
        """Records a broken guarantee, unless there are no examples of it."""
        if examples := list(examples):
            self.breaches[what] += examples


def read_ledger(path):
    """Returns the executions in order. Each has a line for its start, and one if it ended."""
    executions = {}
    for line in path.read_text().splitlines():
        key, job, task, attempt, label, at = json.loads(line)
        if (key, job) in executions:
            executions[key, job].end = at
        else:
            executions[key, job] = Execution(job, task, attempt, label, start=at)
    return sorted(executions.values(), key=lambda execution: execution.start)


def check(load, executions, rows, runs, history):
    """Checks every guarantee, and returns a verdict.

    `rows` and `runs` are the store's jobs and run states by id.
    """
    verdict = Verdict()
    by_job = defaultdict(list)
    for execution in executions:
        by_job[execution.job].append(execution)
    verdict.figures.update(
        {
            "confirmed jobs": len(load.jobs),
            "confirmed runs": len(load.runs),
            "unconfirmed submits": len(load.unconfirmed),
            "executions": len(executions),
        }
    )

    def is_near_a_fault(start, end):
        return _overlaps(history.windows, start, end)

    def is_near_a_long_fault(start, end):
        """Only such a fault can make a worker count as gone."""
        long = [(since, until) for since, until in history.windows if until - since >= LOST_AFTER]
        return _overlaps(long, start, end)

    for what, example in history.breaches:
        verdict.breach(what, [example])
    cut_short = _runs_cut_short(rows, runs, history)
    rows, excused = losses.account(verdict, history, rows, by_job)
    excused |= flow_checks.orphaned_shards(verdict, load, rows, is_near_a_fault)
    for restore in history.restores:
        runs = restore.forgotten_runs | runs
    _check_jobs(verdict, load, by_job, rows, excused, history.jumps)
    _check_rows(verdict, load, by_job, rows, excused)
    _check_runs(verdict, load, executions, runs, cut_short)
    flow_checks.check_broadcasts(verdict, load, executions, runs, cut_short, is_near_a_long_fault)
    flow_checks.check_bursts(verdict, load, executions, excused, history.restores)
    durable_checks.check(verdict, load, executions, rows, excused, history.restores)
    verdict.breach("ran after a rollback", load.rolled_back & by_job.keys())
    _check_ticks(verdict, load, executions, rows, excused, history.jumps)
    duplicated = _check_duplicates(verdict, load, by_job, rows, is_near_a_fault)
    _check_limits(verdict, executions, duplicated, is_near_a_fault)
    return verdict


def _overlaps(spans, start, end):
    return any(start <= until and since <= end for since, until in spans)


def _check_jobs(verdict, load, by_job, rows, excused, jumps):
    for job_id, (job, submitted) in load.jobs.items():
        row, ran = rows.get(job_id), by_job.get(job_id)
        if job_id in excused or losses.is_lost(row):
            continue  # `_check_rows` judges each job that shows as lost.
        if not (row and ran and row.state in ("succeeded", "failed")):
            verdict.breach("lost", [(job_id, job["task"], row and row.state)])
            continue
        failures = job["args"][0] if job["task"] == "flaky" else 0
        expected = ("failed", 3, None) if failures == 3 else ("succeeded", failures + 1, job_id)
        if (row.state, row.attempt, json.loads(row.result or "null")) != expected:
            verdict.breach("wrong outcome", [(job_id, row.state, row.attempt, row.reason)])
        is_early = ran[0].start < submitted + job.get("delay", 0)
        if is_early and not _overlaps(jumps, submitted, ran[0].start):
            verdict.breach("started early", [job_id])


def _check_rows(verdict, load, by_job, rows, excused):
    verdict.breach("ran, but not in the store", by_job.keys() - rows.keys() - excused)
    for row in rows.values():
        if row.id in excused:
            continue
        if losses.is_lost(row):
            # The store may have got the copy of an unconfirmed job that its queue never took.
            if row.id in load.unconfirmed and row.id not in by_job:
                verdict.figures["unconfirmed jobs shown as lost"] += 1
            else:
                verdict.breach("lost", [(row.id, row.task, "shown as lost")])
            continue
        if any(execution.attempt > row.attempt for execution in by_job.get(row.id, ())):
            verdict.breach("ran on after its last attempt", [row.id])
        has_ended = any(
            e.attempt == row.attempt and e.end < math.inf for e in by_job.get(row.id, ())
        )
        if row.state in ("succeeded", "failed") and not (
            has_ended or row.is_fan_out or row.task == "lasting"
        ):
            verdict.breach("final in the store, but it never ended", [row.id])


def _runs_cut_short(rows, runs, history):
    """The runs that a lost step has failed, and those that a restore forgot before their end."""
    with_a_loss = {row.run_id for row in rows.values() if losses.is_lost(row)}
    found = {run for run in with_a_loss if runs.get(run) == "failed"}
    for restore in history.restores:
        forgotten = restore.forgotten_runs
        found |= {run for run in forgotten.keys() - runs.keys() if forgotten[run] == "running"}
    return found


def _check_runs(verdict, load, executions, runs, cut_short):
    whole = [run for run in load.runs if run not in cut_short]
    verdict.figures["runs that a loss cut short"] = len(load.runs) - len(whole)
    verdict.breach("run not succeeded", (run for run in whole if runs.get(run) != "succeeded"))
    starts, ends = {}, defaultdict(lambda: math.inf)
    for execution in executions:
        if execution.task == "step":
            step = tuple(execution.label)  # The run and the step's name.
            starts.setdefault(step, execution.start)
            ends[step] = min(ends[step], execution.end)
    for (run, name), start in starts.items():
        if any(ends[run, parent] > start for parent in PARENTS[name]):
            verdict.breach("started before a parent ended", [(run, name)])
    jobs = {(*each.label, each.job) for each in executions if each.task == "step"}
    counts = Counter((run, name) for run, name, _ in jobs)
    verdict.breach("step with several jobs", (step for step in counts if counts[step] > 1))
    steps = ((run, name) for run in whole for name in PARENTS)
    verdict.breach("step never ran", (step for step in steps if step not in starts))


def _check_ticks(verdict, load, executions, rows, excused, jumps):
    # A set, because a job that ran twice is still one job.
    tick_jobs = {(each.label, each.job) for each in executions if each.task == "tick"}
    ran = Counter(tick for tick, _ in tick_jobs)
    # After a restore, a worker's report may make a tick's row, which then names no time.
    times = {job: tick for tick, job in tick_jobs}
    stored = Counter(row.tick or times.get(row.id) for row in rows.values() if row.task == "tick")
    seconds = range(math.ceil(load.began), int(load.ended) - 1)
    due = {*stored, *(at for at in seconds if not _overlaps(jumps, at, at + _TICK_DELAY))}
    lost = {row.tick for row in rows.values() if row.id in excused}
    verdict.figures["ticks"] = len(due)
    for tick in due:
        if stored[tick] != 1 or ran[tick] not in ((0, 1) if tick in lost else (1,)):
            example = (tick, f"stored {stored[tick]}, ran {ran[tick]}")
            verdict.breach("tick without exactly one job", [example])


def _check_duplicates(verdict, load, by_job, rows, is_near_a_fault):
    """Returns the ids of the jobs that ran an attempt more than once."""
    duplicated = set()
    for job, ran in by_job.items():
        is_durable = ran[0].task == "lasting"
        extra = len(ran) - len({each.label[0] if is_durable else each.attempt for each in ran})
        verdict.figures["duplicate executions"] += extra
        if extra:
            duplicated.add(job)
            # A submit that a fault cut is sent twice, and both may start after the fault.
            # Of a job that the load did not submit, such as a function's child, the store tells.
            stored = min((job in rows and rows[job].submitted_at) or math.inf, ran[0].start)
            since = load.jobs[job][1] if job in load.jobs else load.functions.get(job, stored)
            if not is_near_a_fault(since, ran[-1].start):
                verdict.breach("duplicate with no fault", [job])
    return duplicated


def _check_limits(verdict, executions, duplicated, is_near_a_fault):
    def check_limit(task, permits, held_until):
        holders = []  # The newest comes first.
        for execution in (each for each in executions if each.task == task):
            still_holding = [each for each in holders if held_until(each) > execution.start]
            holders = [execution, *still_holding]
            if len(holders) > permits:
                verdict.figures["overshot limits"] += 1
                is_near = is_near_a_fault(holders[-1].start, execution.start)
                if not is_near and not any(each.job in duplicated for each in holders):
                    verdict.breach("limit overshot with no fault", [execution.job])

    verdict.figures["overshot limits"] = 0
    check_limit(
        "two.at.once", 2, held_until=lambda each: each.end if each.end < math.inf else each.start
    )
    check_limit("twenty.a.second", 20, held_until=lambda each: each.start + 1 - _LEDGER_DELAY)
