"""The HTTP API: which route leads to which operation."""

from typing import NamedTuple

BASE = "/api/v1"


class Route(NamedTuple):
    method: str
    path: str
    op: str
    summary: str
    body_param: str | None = None
    """The one parameter that the request's body holds. By default the body holds them all."""

    @property
    def status(self) -> int:
        return 202 if self.op.endswith(("submit", "submit_many", "broadcast")) else 200

    @property
    def has_body(self) -> bool:
        return self.method in ("POST", "PATCH")


ROUTES = [
    Route("POST", "/jobs", "jobs.submit", "Submit a job"),
    Route("POST", "/jobs/batch", "jobs.submit_many", "Submit up to 10,000 jobs"),
    Route("POST", "/jobs/broadcast", "jobs.broadcast", "Run a job once on every worker"),
    Route("GET", "/jobs", "jobs.list", "List jobs, newest first"),
    Route("GET", "/jobs/{id}", "jobs.get", "Get a job, or wait for its end"),
    Route("POST", "/jobs/wait", "jobs.wait", "Wait for the end of any of several jobs"),
    Route("POST", "/jobs/cancel", "jobs.cancel_many", "Cancel the jobs that match a filter"),
    Route("POST", "/jobs/retry", "jobs.retry_many", "Retry the jobs that match a filter"),
    Route("POST", "/jobs/resend", "jobs.resend", "Send again the jobs that a queue has lost"),
    Route("POST", "/jobs/{id}/cancel", "jobs.cancel", "Cancel a job"),
    Route("POST", "/jobs/{id}/retry", "jobs.retry", "Run a failed or cancelled job again"),
    Route("POST", "/jobs/{id}/move", "jobs.move", "Give a scheduled job another time"),
    Route("POST", "/jobs/{id}/signal", "jobs.signal", "Send a signal to a durable function"),
    # Not below the job, since `GET /jobs/RUN/steps` gets a step of that name.
    Route("GET", "/timelines/{id}", "jobs.steps", "Get a durable function's timeline"),
    Route("GET", "/logs/{id}", "jobs.logs", "Get what a job has logged"),
    Route("GET", "/dead", "dead.list", "List dead letters, newest first"),
    Route("GET", "/dead/groups", "dead.groups", "Count dead letters by task and error"),
    Route("POST", "/dead/replay", "dead.replay", "Run dead letters again"),
    Route("POST", "/dead/purge", "dead.purge", "Delete dead letters"),
    Route("POST", "/runs", "runs.submit", "Submit a workflow"),
    Route("GET", "/runs", "runs.list", "List runs, newest first"),
    Route("GET", "/runs/{id}", "runs.get", "Get a run, or wait for its end"),
    Route("POST", "/runs/{id}/cancel", "runs.cancel", "Cancel a run"),
    Route("POST", "/runs/{id}/resume", "runs.resume", "Repeat what did not succeed in a run"),
    Route("POST", "/schedules", "schedules.put", "Create or replace a schedule"),
    Route("POST", "/schedules/sync", "schedules.sync", "Replace the schedules of an app"),
    Route("GET", "/schedules", "schedules.list", "List schedules by name"),
    Route("GET", "/schedules/{name}", "schedules.get", "Get a schedule"),
    Route("PATCH", "/schedules/{name}", "schedules.edit", "Change a schedule", "changes"),
    Route("DELETE", "/schedules/{name}", "schedules.remove", "Remove a schedule"),
    Route("POST", "/schedules/{name}/pause", "schedules.pause", "Pause a schedule"),
    Route("POST", "/schedules/{name}/resume", "schedules.resume", "Resume a schedule"),
    Route("POST", "/schedules/{name}/trigger", "schedules.trigger", "Fire a schedule now"),
    Route("POST", "/schedules/{name}/backfill", "schedules.backfill", "Fire past ticks"),
    Route("GET", "/queues", "queues.list", "List queues"),
    Route("POST", "/queues/{name}/pause", "queues.pause", "Pause a queue"),
    Route("POST", "/queues/{name}/resume", "queues.resume", "Resume a queue"),
    Route("GET", "/backlogs", "queues.backlogs", "List the largest backlogs, by fair key"),
    Route("GET", "/limits", "limits.list", "List limits, with their holders and waiting jobs"),
    Route("POST", "/limits/{name}/set", "limits.set", "Change a limit"),
    Route("POST", "/limits/{name}/reset", "limits.reset", "Give a limit the code's values again"),
    Route("GET", "/aside", "aside.list", "List what the server has set aside"),
    Route("POST", "/aside/retry", "aside.retry", "Try again what was set aside"),
    Route("POST", "/aside/discard", "aside.discard", "Give up what was set aside"),
    Route("GET", "/tasks/{name}", "tasks.get", "Get a task's own queue and priority"),
    Route("GET", "/tasks", "tasks.list", "List tasks, with the last hour's counts"),
    Route("GET", "/stats/{name}", "tasks.stats", "Get a task's counts and percentiles"),
    Route("GET", "/audit", "audit.list", "List operators' changes, or the rescuer's repairs"),
    Route("GET", "/workers", "workers.list", "List workers"),
    Route("GET", "/stats", "server.stats", "Get totals and rates"),
    Route("GET", "/server", "server.get", "Get the state of this server"),
]
