"""A model is imported before the app, which works only where Django is set up already."""

import asyncio
import logging
import os

import django
from asgiref.sync import sync_to_async
from celery import shared_task
from django.conf import settings
from django.core import mail
from django.db import connections, transaction

from broker_sched import AsyncSteps, Retry, Steps, current_job
from shop.models import Note

from broker_sched_django import app  # isort: skip

if django.VERSION >= (6, 0):
    from shop import api  # noqa: F401
    from shop.api import elsewhere  # noqa: F401

ONCE = Retry(max_retries=0)


@shared_task
def for_celery(): ...


@app.task(retry=ONCE)
def write(text: str, using: str = "default") -> int:
    logging.getLogger("shop").info("writing %s", text)
    return Note.objects.using(using).create(text=text).id


@app.task(retry=Retry(delay=0))
def second_try() -> int:
    if current_job().attempt == 1:
        with connections["default"].cursor() as cursor:
            cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")
    return Note.objects.filter(text="never").count()


@app.task(retry=ONCE)
def session(using: str) -> int:
    """The id of the database's process for this job's connection."""
    with connections[using].cursor() as cursor:
        return cursor.execute("SELECT pg_backend_pid()").fetchone()[0]


@app.task(retry=ONCE)
async def session_async(using: str) -> int:
    return await sync_to_async(session)(using)


@app.task(retry=ONCE)
async def session_in_pool(using: str) -> int:
    return await asyncio.to_thread(session, using)


@app.task(retry=ONCE, executor="process")
def session_in_child(using: str) -> int:
    return session(using)


@app.task(retry=ONCE)
async def meet(count: int) -> None:
    """Returns only if that many jobs can be in a blocking call at once."""

    def arrive():
        write("here")
        while Note.objects.filter(text="here").count() < count:
            assert not current_job().cancelled

    await sync_to_async(arrive)()


@app.task(retry=ONCE)
async def wait_for_cancel() -> None:
    await Note.objects.acreate(text=str(await session_async("brief")))
    await asyncio.Event().wait()


@app.task(retry=ONCE)
def leave_open() -> None:
    transaction.atomic().__enter__()
    write("never")


@app.task(retry=ONCE, timeout=60)
def in_child(using: str = "default") -> dict:
    return {
        "pid": os.getpid(),
        "notes": list(Note.objects.using(using).values_list("text", flat=True)),
        "keeps_mail": hasattr(mail, "outbox"),
        "debug": settings.DEBUG,
        "submitted": write.submit("from the child").id,
    }


@app.durable(retry=ONCE, executor="process")
def fulfil(steps: Steps) -> int:
    steps.run("first", write, "step")
    steps.sleep("pause", 0.01)
    steps.call("second", write.prepare("step"))
    return Note.objects.filter(text="step").count()


@app.durable(retry=ONCE)
async def fulfil_async(steps: AsyncSteps) -> int:
    await steps.run("first", write, "async step")
    await steps.sleep("pause", 0.01)
    return await Note.objects.filter(text="async step").acount()


app.schedule("nightly", write.prepare("tick"), cron="0 3 1 1 *")
