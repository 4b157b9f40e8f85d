"""The tasks of `with_celery`, unchanged, on our worker."""

from broker_sched_celery import adopt

from benchmarks.contenders import with_celery

app = adopt(with_celery.app)
