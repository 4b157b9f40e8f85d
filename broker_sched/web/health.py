"""`/healthz`, `/readyz` and `/metrics`."""

import asyncio
import contextlib
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from broker_sched.engine.rescue import Repair
from broker_sched.model.errors import RequestFailed
from broker_sched.model.states import FINAL_STATES, State
from broker_sched.protocol.fleet import QueueStatus, ServerStatus, WorkerStatus
from broker_sched.server.health import SERVICES
from broker_sched.server.metrics import Metrics
from broker_sched.server.server import Server
from broker_sched.web.bridge import bridge_of, call

PROBES = ("/healthz", "/readyz")

_TIMEOUT = 3

router = APIRouter(include_in_schema=False)


@router.get("/healthz")
async def healthz() -> Response:
    return JSONResponse({"status": "ok"})


@router.get("/readyz")
async def readyz(request: Request) -> Response:
    """Reports readiness. It needs no token, so it only names the part that is unavailable."""
    server = bridge_of(request).server
    problem = None
    if not server.has_started:
        problem = "starting"
    elif server.context.broker is None:
        problem = "no broker"
    else:
        try:
            await asyncio.wait_for(call(request, "runs.list", {"limit": 1}), _TIMEOUT)
        except (RequestFailed, TimeoutError):
            problem = "no database"
        else:
            problem = await bridge_of(request).on_server_loop(_stall_of(server))
    return JSONResponse({"status": problem or "ok"}, 503 if problem else 200)


async def _stall_of(server: Server) -> str | None:
    """Names what holds the server up, without the details that `doctor` gives."""
    context = server.context
    if context.database.failure is not None:
        return "the database takes no writes"
    for stall in context.health.stalls():
        parts = [part for part in ("the broker", "the database") if part in stall.cause]
        return f"the {stall.service} is stalled by {parts[0] if parts else 'an error'}"
    return None


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """Reports the metrics that can be had, and leaves out the rest.

    The tracker's come first, because its lag matters most when the store is unavailable.
    """
    families = list(_job_metrics(bridge_of(request).server.metrics))
    with contextlib.suppress(RequestFailed, TimeoutError):
        async with asyncio.timeout(_TIMEOUT):
            server = await call(request, "server.get")
            families += _server_metrics(server)
            if server.is_connected:
                families += _tracker_metrics(server)
                families.append(_worker_metric((await call(request, "workers.list")).workers))
                families += _queue_metrics((await call(request, "queues.list")).queues)
    return Response(generate_latest(_Collector(families)), media_type=CONTENT_TYPE_LATEST)


class _Collector:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _job_metrics(metrics: Metrics) -> Iterator[Metric]:
    task = ["task"]
    jobs = CounterMetricFamily("broker_sched_jobs", "Jobs that ended.", labels=[*task, "outcome"])
    retries = CounterMetricFamily("broker_sched_retries", "Attempts to be repeated.", labels=task)
    wait = HistogramMetricFamily("broker_sched_wait_seconds", "Time in the queue.", labels=task)
    run = HistogramMetricFamily("broker_sched_run_seconds", "Time of an attempt.", labels=task)
    for name, measured in list(metrics.tasks.items()):
        for state in sorted(FINAL_STATES):
            jobs.add_metric([name, state], measured.outcomes[state])
        retries.add_metric([name], measured.outcomes[State.RETRYING])
        wait.add_metric([name], list(measured.wait_time.buckets()), measured.wait_time.total)
        run.add_metric([name], list(measured.run_time.buckets()), measured.run_time.total)
    late = HistogramMetricFamily("broker_sched_schedule_lateness_seconds", "From tick to firing.")
    late.add_metric([], list(metrics.lateness.buckets()), metrics.lateness.total)
    yield from (jobs, retries, wait, run, late)


def _server_metrics(server: ServerStatus) -> Iterator[Metric]:
    meaning = "How long a service that has work has made no progress, once that is over 5 s."
    stalled = GaugeMetricFamily("broker_sched_stalled_seconds", meaning, labels=["service"])
    seconds = {stall.service: stall.seconds for stall in server.stalls}
    for service in SERVICES:
        stalled.add_metric([service], seconds.get(service, 0))
    meaning = "1 for a queue that refuses the jobs which the server has released for it."
    refusing = GaugeMetricFamily("broker_sched_queue_refusing", meaning, labels=["queue"])
    for queue in server.refusing:
        refusing.add_metric([queue], 1)
    repairs = CounterMetricFamily("broker_sched_repairs", "The rescuer's repairs.", labels=["kind"])
    for kind in Repair:
        repairs.add_metric([kind], server.repairs.get(kind, 0))
    yield from (stalled, refusing, repairs)
    if server.set_aside is not None:
        yield GaugeMetricFamily(
            "broker_sched_set_aside", "What waits for an operator.", server.set_aside
        )


def _tracker_metrics(server: ServerStatus) -> Iterator[Metric]:
    if (lag := server.tracker_lag) is not None:
        meaning = "The age of the oldest news not yet recorded."
        yield GaugeMetricFamily("broker_sched_tracker_lag_seconds", meaning, lag)
    if (backlog := server.tracker_backlog) is not None:
        meaning = "Messages that wait for the tracker."
        yield GaugeMetricFamily("broker_sched_tracker_backlog", meaning, backlog)


def _worker_metric(workers: list[WorkerStatus]) -> Metric:
    live = sum(worker.state != "lost" for worker in workers)
    return GaugeMetricFamily("broker_sched_live_workers", "Workers that send heartbeats.", live)


def _queue_metrics(queues: list[QueueStatus]) -> Iterator[Metric]:
    label = ["queue"]
    depth = GaugeMetricFamily("broker_sched_queue_depth", "Messages that wait.", labels=label)
    workers = GaugeMetricFamily("broker_sched_queue_workers", "Its live workers.", labels=label)
    for queue in queues:
        if queue.depth is not None:  # A name that a publisher made up gets no label.
            depth.add_metric([queue.name], queue.depth)
            workers.add_metric([queue.name], queue.workers)
    yield from (depth, workers)
