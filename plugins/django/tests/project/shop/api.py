"""Tasks of Django's own API."""

import threading

from django.tasks import task

from broker_sched import GiveUp, RetryLater
from shop.models import Note


class Refused(Exception):
    pass


@task
def echo(*args, **kwargs):
    return args, kwargs


@task(priority=10, queue_name="mail")
async def count(text):
    return await Note.objects.filter(text=text).acount()


@task(takes_context=True, backend="patient")
def flaky(context, failures):
    if context.attempt <= failures:
        raise Refused(f"attempt {context.attempt}")
    return [context.task_result.id, context.attempt, context.task_result.task.priority]


@task(backend="patient")
async def fail(kind):
    raise {"plain": KeyError(1), "final": GiveUp(), "later": RetryLater(1, spend_retry=False)}[kind]


@task(backend="hasty")
def hang():
    threading.Event().wait()


@task
def no_json():
    return object()


@task(backend="immediate")
def elsewhere():
    return "ran"
