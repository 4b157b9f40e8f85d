"""Celery at its best for priorities: a process for each slot, and no prefetch beyond those."""

from celery import Celery
from celery.worker.consumer.tasks import Tasks
from kombu import Exchange, Queue

from benchmarks.contenders import mixed_job
from benchmarks.contenders.mixed_plan import RETRY_SECONDS, SLOTS
from benchmarks.contenders.stopwatch import QUEUE, URL

# A worker raises its prefetch for each delayed job that it holds, which reaches a running consumer
# only if the prefetch is the channel's. On RabbitMQ 4 Celery sets the consumer's instead, so
# delayed jobs would leave most slots empty. No setting changes that.
Tasks.qos_global = lambda self, consumer: True

app = Celery(broker=URL)
app.conf.update(
    broker_transport_options={"confirm_publish": True},
    task_acks_late=True,
    task_ignore_result=True,
    task_queues=[Queue(QUEUE, Exchange(QUEUE), QUEUE, queue_arguments={"x-max-priority": 10})],
    task_default_queue=QUEUE,
    worker_prefetch_multiplier=1,
    worker_enable_remote_control=False,
)
_work = app.task(
    mixed_job.work,
    name="work",
    autoretry_for=(mixed_job.FirstAttempt,),
    max_retries=1,
    default_retry_delay=RETRY_SECONDS,
)


def worker(task):
    quiet = "--without-gossip --without-mingle --without-heartbeat --loglevel warning"
    return f"celery -A {__name__} worker --pool prefork --concurrency {SLOTS} {quiet}"


def submit(args, priority, delay):
    _work.apply_async(args, priority=priority, countdown=delay or None)
