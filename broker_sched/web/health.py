"""`/healthz`, `/readyz` and `/metrics`."""

import asyncio
import contextlib
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from broker_sched.model.errors import RequestFailed
from broker_sched.model.states import FINAL_STATES, State
from broker_sched.protocol.fleet import QueueStatus, ServerStatus, WorkerStatus
from broker_sched.server.metrics import Metrics
from broker_sched.web.bridge import bridge_of, call

PROBES = ("/healthz", "/readyz")

_PATIENCE = 3

router = APIRouter(include_in_schema=False)


@router.get("/healthz")
async def healthz() -> Response:
    return JSONResponse({"status": "ok"})


@router.get("/readyz")
async def readyz(request: Request) -> Response:
    """It needs no token, so it says no more than which part is away."""
    server, problem = bridge_of(request).server, None
    if not server.has_started:
        problem = "starting"
    elif server.context.broker is None:
        problem = "no broker"
    else:
        try:
            await asyncio.wait_for(call(request, "runs.list", {"limit": 1}), _PATIENCE)
        except (RequestFailed, TimeoutError):
            problem = "no database"
    return JSONResponse({"status": problem or "ok"}, 503 if problem else 200)


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """It leaves out what it cannot know: the tracker's lag matters most with the store away."""
    families = list(_recorded(bridge_of(request).server.metrics))
    with contextlib.suppress(RequestFailed, TimeoutError):
        async with asyncio.timeout(_PATIENCE):
            if (server := await call(request, "server.get")).is_connected:
                families += _of_tracker(server)
                families.append(_of_workers((await call(request, "workers.list")).workers))
                families += _of_queues((await call(request, "queues.list")).queues)
    return Response(generate_latest(_Collected(families)), media_type=CONTENT_TYPE_LATEST)


class _Collected:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _recorded(metrics: Metrics) -> Iterator[Metric]:
    task = ["task"]
    jobs = CounterMetricFamily("broker_sched_jobs", "Jobs that ended.", labels=[*task, "outcome"])
    retries = CounterMetricFamily("broker_sched_retries", "Attempts to be repeated.", labels=task)
    wait = HistogramMetricFamily("broker_sched_wait_seconds", "Time in the queue.", labels=task)
    run = HistogramMetricFamily("broker_sched_run_seconds", "Time of an attempt.", labels=task)
    for name, own in list(metrics.tasks.items()):
        for state in sorted(FINAL_STATES):
            jobs.add_metric([name, state], own.outcomes[state])
        retries.add_metric([name], own.outcomes[State.RETRYING])
        wait.add_metric([name], list(own.wait_time.buckets()), own.wait_time.total)
        run.add_metric([name], list(own.run_time.buckets()), own.run_time.total)
    late = HistogramMetricFamily("broker_sched_schedule_lateness_seconds", "From tick to firing.")
    late.add_metric([], list(metrics.lateness.buckets()), metrics.lateness.total)
    yield from (jobs, retries, wait, run, late)


def _of_tracker(server: ServerStatus) -> Iterator[Metric]:
    if (lag := server.tracker_lag) is not None:
        meaning = "The age of the oldest news not yet recorded."
        yield GaugeMetricFamily("broker_sched_tracker_lag_seconds", meaning, lag)
    if (backlog := server.tracker_backlog) is not None:
        meaning = "Messages that wait for the tracker."
        yield GaugeMetricFamily("broker_sched_tracker_backlog", meaning, backlog)


def _of_workers(workers: list[WorkerStatus]) -> Metric:
    live = sum(worker.state != "lost" for worker in workers)
    return GaugeMetricFamily("broker_sched_live_workers", "Workers that send heartbeats.", live)


def _of_queues(queues: list[QueueStatus]) -> Iterator[Metric]:
    label = ["queue"]
    depth = GaugeMetricFamily("broker_sched_queue_depth", "Messages that wait.", labels=label)
    workers = GaugeMetricFamily("broker_sched_queue_workers", "Its live workers.", labels=label)
    for queue in queues:
        if queue.depth is not None:  # A name that a publisher made up gets no label.
            depth.add_metric([queue.name], queue.depth)
            workers.add_metric([queue.name], queue.workers)
    yield from (depth, workers)
