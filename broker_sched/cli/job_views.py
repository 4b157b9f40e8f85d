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
    "parent": "parent_id",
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
    fields["waiting for"] = job.get("waiting_for")
    fields["cancel"] = "under way" if job.get("is_cancelling") else None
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
    if job.get("signals"):
        fields["signals"] = "not taken: " + output.counts_text(job["signals"])
    output.fields(fields)
    if job.get("steps"):
        output.say("")
        _show_steps(job["steps"])
    for attempt in job["attempts"]:
        _show_attempt(attempt)


def _show_steps(steps: list[Data]) -> None:
    rows = [
        (output.short_time(step["started_at"]), step["kind"], step["name"], step["state"])
        for step in steps
    ]
    output.table(("started", "kind", "name", "state"), rows, list(map(_step_note, steps)))


def _step_note(step: Data) -> str | None:
    parts = [f"{step['kind']} {step['child_id']}"] if step["child_id"] else []
    if step["error"]:
        parts.append(str(output.error_text(step)))
    elif step["result"] is not None and step["state"] == "succeeded":
        parts.append(output.json_text(step["result"], longest=200))
    if step["due_at"] and not step["finished_at"]:
        parts.append(f"until {output.exact_time(step['due_at'])}")
    return ", ".join(parts) or None


def _show_attempt(attempt: Data) -> None:
    when = output.exact_time(attempt["started_at"] or attempt["picked_at"])
    output.say("")
    output.say(f"{_name_of(attempt)}: {attempt['state']}, {when}, on {attempt['worker']}")
    if error := attempt["error"]:
        details = error.get("traceback") or str(output.error_text(attempt))
        for line in details.splitlines():
            output.say(f"  {line}")


def _name_of(attempt: Data) -> str:
    replay = f" of replay {attempt['generation'] - 1}" if attempt["generation"] > 1 else ""
    return f"attempt {attempt['attempt']}{replay}"


def show_logs(logs: list[Data]) -> None:
    for log in logs:
        how = "interrupted, " if log["was_interrupted"] else ""
        when = output.exact_time(log["started_at"])
        output.say(f"{_name_of(log)}: {how}{when}, on {log['worker']}")
        for line in log["lines"]:
            if line["omitted_before"]:
                output.say(f"  … lines not kept: {line['omitted_before']:,}")
            first, *rest = line["message"].split("\n")
            when = output.exact_time(line["at"])
            output.say(f"  {when} {line['level']:<7} {line['logger']} {first}")
            for text in rest:
                output.say(f"      {text}")


def _note(job: Data) -> str | None:
    if job["state"] == "scheduled" and job["run_at"]:
        return f"runs at {output.exact_time(job['run_at'])}"
    if job.get("waiting_for"):
        return f"waiting for {job['waiting_for']}"
    if job["error"] and job["state"] in ("failed", "retrying"):
        return f"{job['reason']}, attempt {job['attempt']}: {output.error_text(job)}"
    return None


def _progress(progress: Data) -> str:
    total = f" of {progress['total']:,.15g}" if "total" in progress else ""
    return f"{progress['done']:,.15g}{total} {progress.get('message', '')}".rstrip()


def show_task_stats(stats: Data) -> None:
    fields = {"window": f"the last {stats['window']:,} s"}
    fields |= {name: f"{stats[name]:,}" for name in ("succeeded", "failed", "retried")}
    for label, times in (("run time", stats["run_time"]), ("wait time", stats["wait_time"])):
        if times:
            fields[label] = ", ".join(f"{name} {seconds:g} s" for name, seconds in times.items())
    output.fields({**fields, "schedules": ", ".join(stats["schedules"]) or None})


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
