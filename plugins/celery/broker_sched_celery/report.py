"""Says of each setting, queue, task and schedule of a Celery app what becomes of it.

No finding holds a setting's value, which may be a secret.
"""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from celery import Celery, Task, signals
from celery.app.defaults import DEFAULTS
from celery.schedules import crontab
from kombu.common import Broadcast

from broker_sched_celery import beat, limits, queues
from broker_sched_celery.broker import broker_url
from broker_sched_celery.names import our_name

CARRIES_OVER, DIFFERS, UNSUPPORTED = "carries over", "differs", "not supported"
NOT_RABBITMQ = "it is no AMQP URL, and broker-sched works only on RabbitMQ"


class Finding(NamedTuple):
    verdict: str
    subject: str
    detail: str = ""


_LOGS = "logs have our format: see BROKER_SCHED_LOG_FORMAT, or set them up in `setup_logging`"
_PREFETCH = "a worker adjusts its prefetch to the length of its jobs"
_CONNECTING = "a worker connects by our own settings, and tries again for ever"
_NO_BEAT = "servers keep the schedules in their store"
_NO_POOL = "there is no pool of Celery's"
_CLASS = "a class of Celery's worker has no place in ours"
_OTHERWISE = {
    "beat_cron_starting_deadline": "a tick that was missed is made up for once, however late",
    "beat_max_loop_interval": _NO_BEAT,
    "beat_schedule_filename": _NO_BEAT,
    "beat_sync_every": _NO_BEAT,
    "broker_channel_error_retry": _CONNECTING,
    "broker_connection_max_retries": _CONNECTING,
    "broker_connection_retry": _CONNECTING,
    "broker_connection_retry_on_startup": _CONNECTING,
    "broker_failover_strategy": _CONNECTING,
    "broker_heartbeat": _CONNECTING,
    "broker_heartbeat_checkrate": _CONNECTING,
    "broker_use_ssl": "a worker takes its files, and always checks the broker's certificate",
    "task_acks_late": "it is always so. The setting still decides whether `Reject` requeues",
    "task_default_rate_limit": "each task's rate holds across all workers, not for each",
    "worker_cancel_long_running_tasks_on_connection_loss": "a running job goes on",
    "worker_concurrency": "give the worker --concurrency and --processes",
    "worker_detect_quorum_queues": _PREFETCH,
    "worker_disable_prefetch": _PREFETCH,
    "worker_enable_prefetch_count_reduction": _PREFETCH,
    "worker_enable_soft_shutdown_on_idle": "give the worker --grace",
    "worker_eta_task_limit": "jobs with an eta wait in the store, not in a worker",
    "worker_hijack_root_logger": _LOGS,
    "worker_log_color": _LOGS,
    "worker_log_datefmt": _LOGS,
    "worker_log_format": _LOGS,
    "worker_lost_wait": _NO_POOL,
    "worker_max_memory_per_child": "give the worker --max-memory",
    "worker_max_tasks_per_child": "give the worker --max-jobs",
    "worker_pool": 'tasks run on threads, or in processes with adopt(..., executor="process")',
    "worker_pool_putlocks": _NO_POOL,
    "worker_pool_start_method": "child processes are spawned, never forked",
    "worker_prefetch_multiplier": _PREFETCH,
    "worker_proc_alive_timeout": _NO_POOL,
    "worker_redirect_stdouts": "what a task prints goes to the worker's own output",
    "worker_redirect_stdouts_level": "what a task prints goes to the worker's own output",
    "worker_soft_shutdown_timeout": "give the worker --grace",
    "worker_state_db": "a job that waits in the store is cancelled there; no file is kept",
    "worker_task_log_datefmt": _LOGS,
    "worker_task_log_format": _LOGS,
    "worker_timer_precision": "servers release a job at its eta",
}
_NOT_AT_ALL = {
    "worker_agent": _CLASS,
    "worker_autoscaler": _CLASS,
    "worker_consumer": _CLASS,
    "worker_direct": "a worker has no lasting name. Give it a queue of its own with --queue",
    "worker_pool_restarts": _NO_POOL,
    "worker_send_task_events": "workers send no events, so use our dashboard in place of Flower",
    "worker_timer": _CLASS,
}
_AS_IN_CELERY = (
    "beat_schedule",
    "beat_scheduler",  # `_schedules` speaks of it.
    "worker_deduplicate_successful_tasks",
    "worker_disable_rate_limits",
    "worker_enable_remote_control",
)
"""The other settings for the worker and beat. All the rest are applied by Celery's own code."""
_UNSENT_SIGNALS = (
    "beat_embedded_init",
    "beat_init",
    "eventlet_pool_apply",
    "eventlet_pool_postshutdown",
    "eventlet_pool_preshutdown",
    "eventlet_pool_started",
    "heartbeat_sent",
    "user_preload_options",
    "worker_before_create_process",
)


def findings(celery: Celery, *, executor: str, takes_beat: bool) -> list[Finding]:
    """The app's tasks must be imported."""
    return [
        *_always(executor),
        *_settings(celery),
        *_extensions(celery),
        *_queues(celery),
        *(_task(celery, task, executor) for task in _own_tasks(celery)),
        *_schedules(celery, takes_beat),
    ]


def _always(executor: str) -> Iterator[Finding]:
    yield Finding(DIFFERS, "crashes", "a job that was running when its worker died runs again")
    if executor == "thread":
        yield Finding(
            DIFFERS,
            "threads",
            "tasks with no time limit share a process, and terminate=True cannot stop them. "
            'If they are not thread-safe, or CPU-bound, use adopt(..., executor="process")',
        )
    yield Finding(
        DIFFERS,
        "long tasks",
        "a message is acknowledged after its task, so one that outlasts the broker's consumer "
        "timeout, 30 minutes by default, may run twice. Raise it with a policy on Celery's queues",
    )
    yield Finding(DIFFERS, "large messages", "one above BROKER_SCHED_MAX_JOB_SIZE is a dead letter")


def _settings(celery: Celery) -> Iterator[Finding]:
    for name in sorted(DEFAULTS):
        value, subject = celery.conf.get(name), f"setting {name}"
        if name == "broker_url" and broker_url(celery) is None:
            yield Finding(UNSUPPORTED, subject, NOT_RABBITMQ)
        elif value == DEFAULTS[name] or not (value or DEFAULTS[name]):
            continue
        elif name in _OTHERWISE:
            yield Finding(DIFFERS, subject, _OTHERWISE[name])
        elif name in _NOT_AT_ALL:
            yield Finding(UNSUPPORTED, subject, _NOT_AT_ALL[name])
        elif name.startswith(("worker_", "beat_")) and name not in _AS_IN_CELERY:
            yield Finding(UNSUPPORTED, subject, "only Celery's own worker or beat reads it")
        elif name == "accept_content" and "pickle" in repr(value).replace(
            "-python-serialize", "pickle"
        ):
            yield Finding(
                CARRIES_OVER, subject, "pickle is read, so whoever can submit can run code"
            )
        elif name != "beat_scheduler":
            yield Finding(CARRIES_OVER, subject)


def _extensions(celery: Celery) -> Iterator[Finding]:
    for kind in ("worker", "consumer"):
        for name in sorted(getattr(step, "__name__", str(step)) for step in celery.steps[kind]):
            yield Finding(UNSUPPORTED, f"bootstep {name}", "use a worker's signal or a plugin")
    if any(celery.user_options.values()):
        yield Finding(UNSUPPORTED, "user_options", "our commands take no options of Celery's")
    for name in _UNSENT_SIGNALS:
        # Celery's own support for Django listens to one of them.
        receivers = getattr(signals, name)._live_receivers(None)
        if any(not getattr(each, "__module__", "").startswith("celery.") for each in receivers):
            yield Finding(UNSUPPORTED, f"signal {name}", "it is never sent")


def _queues(celery: Celery) -> Iterator[Finding]:
    consumed = queues.default_queues(celery)
    for queue in consumed:
        subject, arguments = f"queue {queue.alias or queue.name}", queue.queue_arguments or {}
        notes = []
        if problem := queues.why_unfit(queue):
            yield Finding(UNSUPPORTED, subject, problem)
            continue
        if queues.our_queue(queue) != (queue.alias or queue.name):
            notes.append(f"our commands call it {queues.our_queue(queue)}")
        if isinstance(queue, Broadcast):
            notes.append("each process gets a copy, and a copy that waits runs on any worker")
        if "x-dead-letter-exchange" in arguments:
            notes.append("a rejected task becomes one of our dead letters, not one of the queue's")
        if queue.consumer_arguments or queue.no_ack:
            notes.append("its consumer_arguments and no_ack do not apply")
        yield Finding(DIFFERS if notes else CARRIES_OVER, subject, "; ".join(notes))
    for name in sorted(_routed_queues(celery) - {queue.name for queue in consumed}):
        detail = f"as with -Q, a worker takes it only with --queue {our_name(name)}"
        yield Finding(CARRIES_OVER, f"queue {name}", detail)


def _routed_queues(celery: Celery) -> set[str]:
    """As far as they can be known without calling a router function."""
    routes = [
        route
        for table in celery.amqp.routes
        for kind in ("map", "patterns")
        for route in getattr(table, kind, {}).values()
    ]
    named = [route.get("queue") if isinstance(route, dict) else route for route in routes]
    named += [getattr(task, "queue", None) for task in celery.tasks.values()]
    return {str(getattr(queue, "name", queue)) for queue in named if queue}


def _own_tasks(celery: Celery) -> list[Any]:
    return [task for name, task in sorted(celery.tasks.items()) if not name.startswith("celery.")]


def _task(celery: Celery, task: Any, executor: str) -> Finding:
    subject = f"task {task.name}"
    if task.Strategy != Task.Strategy:
        detail = "it has a Strategy of its own, as with celery-batches. Write it as a native task"
        return Finding(UNSUPPORTED, subject, detail)
    if limit := limits.rate_limit(celery, task):
        detail = f"its rate of {limit.rate} holds across all workers, as the limit {limit.name}"
        return Finding(DIFFERS, subject, detail)
    needs_child = executor == "thread" and any(limits.time_limits(task))
    detail = "it runs in a child process, for its time limit" if needs_child else ""
    return Finding(CARRIES_OVER, subject, detail)


def _schedules(celery: Celery, takes_beat: bool) -> Iterator[Finding]:
    if not takes_beat or beat.has_own_scheduler(celery):
        cause = "the app names a scheduler of its own" if takes_beat else "beat is False"
        yield Finding(DIFFERS, "schedules", f"{cause}, so keep `celery beat` running")
        return
    if "django_celery_beat" in sys.modules:
        detail = "its entries in the database need `celery beat`: keep that, and set beat=False"
        yield Finding(UNSUPPORTED, "django-celery-beat", detail)
    for name, entry in sorted(beat.entries(celery).items()):
        subject, timing = f"schedule {name}", beat.timing(entry.schedule)
        if timing is None and type(entry.schedule) is crontab:
            detail = 'its time zone has no name: set timezone to one, like "Europe/Berlin"'
            yield Finding(UNSUPPORTED, subject, detail)
        elif timing is None:
            kind = type(entry.schedule).__name__
            detail = f"this {kind} has no equal here: keep `celery beat`, and set beat=False"
            yield Finding(UNSUPPORTED, subject, detail)
        elif "every" in timing:
            detail = f"its periods of {timing['every']:g} s count from 1970, not from beat's start"
            yield Finding(DIFFERS, subject, detail)
        elif entry.schedule.nowfun:
            yield Finding(DIFFERS, subject, f"it follows {timing['timezone']}, not its nowfun")
        else:
            yield Finding(CARRIES_OVER, subject, f"{timing['cron']} in {timing['timezone']}")
