"""Runs a Celery project on broker-sched: `app = adopt(celery_app)`."""

from broker_sched_celery.adoption import adopt

__all__ = ["adopt"]
