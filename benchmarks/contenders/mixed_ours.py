"""Default settings, but for the slots."""

from benchmarks.contenders import mixed_job
from benchmarks.contenders.mixed_plan import RETRY_SECONDS, SLOTS
from broker_sched import App, Retry

app = App()
_retry = Retry(max_retries=1, delay=RETRY_SECONDS, jitter=False)
_work = app.task(name="work", retry=_retry)(mixed_job.work)


def worker(task):
    return f"broker_sched worker {__name__}:app --concurrency {SLOTS}"


def submit(args, priority, delay):
    _work.options(priority=priority, **({"delay": delay} if delay else {})).submit(*args)
