"""Jobs for a terminal."""

from broker_sched.cli import output
from broker_sched.cli.output import Data


def show_jobs(jobs: list[Data]) -> None:
    rows = [
        (job["id"], job["state"], output.short_time(job["submitted_at"]), job["task"])
        for job in jobs
    ]
    output.table(("id", "state", "submitted", "task"), rows, [_note(job) for job in jobs])


def show_job(job: Data) -> None:
    submitted = job["job"] or {}
    names = (
        "id",
        "task",
        "state",
        "reason",
        "queue",
        "priority",
        "key",
        "run_id",
        "schedule",
        "trace_id",
    )
    times = (
        "submitted_at",
        "run_at",
        "expires_at",
        "picked_at",
        "started_at",
        "finished_at",
        "retry_at",
    )
    output.fields(
        {name.removesuffix("_id"): job[name] for name in names}
        | {"description": submitted.get("description")}
        | {
            name: output.data(submitted[name])
            for name in ("args", "kwargs", "meta")
            if name in submitted
        }
        | {
            name.replace("ed_at", "ed").replace("_", " "): output.exact_time(job[name])
            for name in times
        }
        | {"worker": job["worker"], "progress": job["progress"] and _progress(job["progress"])}
        | {"result": output.data(job["result"]) if job["state"] == "succeeded" else None}
        | {"error": output.error_of(job)}
    )
    for attempt in job["attempts"]:
        replay = f" of replay {attempt['generation'] - 1}" if attempt["generation"] > 1 else ""
        when = output.exact_time(attempt["started_at"] or attempt["picked_at"])
        output.say("")
        output.say(
            f"attempt {attempt['attempt']}{replay}: {attempt['state']}, {when}, "
            f"on {attempt['worker']}"
        )
        if error := attempt["error"]:
            for line in (error.get("traceback") or str(output.error_of(attempt))).splitlines():
                output.say(f"  {line}")


def _note(job: Data) -> str | None:
    if job["state"] == "scheduled":
        return f"runs at {output.exact_time(job['run_at'])}"
    if job["error"] and job["state"] in ("failed", "retrying"):
        return f"{job['reason']}, attempt {job['attempt']}: {output.error_of(job)}"
    return None


def _progress(progress: Data) -> str:
    total = f" of {progress['total']:g}" if "total" in progress else ""
    return f"{progress['done']:g}{total} {progress.get('message', '')}".rstrip()


def show_stats(stats: output.Data) -> None:
    rate, run, wait = (stats[f] for f in ("success_rate", "average_run_time", "average_wait_time"))
    output.fields(
        {
            "stored": output.counts({s: n for s, n in stats["counts"].items() if n}) or "no jobs",
            "window": f"the last {stats['window']:,} s",
            **{name: f"{stats[name]:,}" for name in ("succeeded", "failed", "retried")},
            "success": None if rate is None else f"{rate:.1%}",
            "run time": None if run is None else f"{run:.3f} s on average",
            "wait time": None if wait is None else f"{wait:.3f} s on average",
        }
    )
