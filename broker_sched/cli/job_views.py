"""Jobs for a terminal."""

from broker_sched.cli import output
from broker_sched.cli.output import Data

# By label, the fields of a job's status that `show_job` prints.
_PLAIN_FIELDS = {
    "id": "id",
    "task": "task",
    "state": "state",
    "reason": "reason",
    "queue": "queue",
    "priority": "priority",
    "key": "key",
    "run": "run_id",
    "schedule": "schedule",
    "trace": "trace_id",
}
_TIME_FIELDS = {
    "submitted": "submitted_at",
    "run at": "run_at",
    "expires at": "expires_at",
    "picked": "picked_at",
    "started": "started_at",
    "finished": "finished_at",
    "retry at": "retry_at",
}


def show_jobs(jobs: list[Data]) -> None:
    rows = [
        (job["id"], job["state"], output.short_time(job["submitted_at"]), job["task"])
        for job in jobs
    ]
    output.table(("id", "state", "submitted", "task"), rows, [_note(job) for job in jobs])


def show_job(job: Data) -> None:
    submitted = job["job"] or {}
    fields = {label: job[name] for label, name in _PLAIN_FIELDS.items()}
    fields["description"] = submitted.get("description")
    for name in ("args", "kwargs", "meta"):
        if name in submitted:
            fields[name] = output.json_text(submitted[name])
    for label, name in _TIME_FIELDS.items():
        fields[label] = output.exact_time(job[name])
    fields["worker"] = job["worker"]
    if job["progress"]:
        fields["progress"] = _progress(job["progress"])
    if job["state"] == "succeeded":
        fields["result"] = output.json_text(job["result"])
    fields["error"] = output.error_text(job)
    output.fields(fields)
    for attempt in job["attempts"]:
        _show_attempt(attempt)


def _show_attempt(attempt: Data) -> None:
    replay = f" of replay {attempt['generation'] - 1}" if attempt["generation"] > 1 else ""
    when = output.exact_time(attempt["started_at"] or attempt["picked_at"])
    output.say("")
    output.say(
        f"attempt {attempt['attempt']}{replay}: {attempt['state']}, {when}, on {attempt['worker']}"
    )
    if error := attempt["error"]:
        details = error.get("traceback") or str(output.error_text(attempt))
        for line in details.splitlines():
            output.say(f"  {line}")


def _note(job: Data) -> str | None:
    if job["state"] == "scheduled" and job["run_at"]:
        return f"runs at {output.exact_time(job['run_at'])}"
    if job["error"] and job["state"] in ("failed", "retrying"):
        return f"{job['reason']}, attempt {job['attempt']}: {output.error_text(job)}"
    return None


def _progress(progress: Data) -> str:
    total = f" of {progress['total']:g}" if "total" in progress else ""
    return f"{progress['done']:g}{total} {progress.get('message', '')}".rstrip()


def show_stats(stats: Data) -> None:
    rate = stats["success_rate"]
    run = stats["average_run_time"]
    wait = stats["average_wait_time"]
    stored = {state: count for state, count in stats["counts"].items() if count}
    output.fields(
        {
            "stored": output.counts_text(stored) or "no jobs",
            "window": f"the last {stats['window']:,} s",
            **{name: f"{stats[name]:,}" for name in ("succeeded", "failed", "retried")},
            "success": None if rate is None else f"{rate:.1%}",
            "run time": None if run is None else f"{run:.3f} s on average",
            "wait time": None if wait is None else f"{wait:.3f} s on average",
        }
    )
