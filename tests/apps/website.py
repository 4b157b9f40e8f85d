"""A Django site for real web servers. A request makes a query, a submit and a query."""

import django
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import JsonResponse
from django.urls import path

from broker_sched import App

settings.configure(
    ROOT_URLCONF=__name__,
    DEBUG_PROPAGATE_EXCEPTIONS=True,
    ALLOWED_HOSTS=["*"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
)
django.setup()
app = App()


@app.task(name="add")
def add(a: int, b: int) -> int: ...


def query(number):
    with connection.cursor() as cursor:
        return cursor.execute("SELECT %s", [number]).fetchone()[0]


def blocking(request, number):
    job = add.submit(query(number), 1)
    return JsonResponse({"sum": query(job.result(60))})


def plain(request, number):
    return JsonResponse({"sum": add.submit(number, 1).result(60)})


async def awaiting(request, number):
    job = await add.submit_async(number, 1)
    return JsonResponse({"sum": await job.result(60)})


urlpatterns = [path(f"{view.__name__}/<int:number>", view) for view in (blocking, plain, awaiting)]
wsgi, asgi = get_wsgi_application(), get_asgi_application()
add.submit(0, 0)  # With --preload, the workers are forked from a process that is connected.
