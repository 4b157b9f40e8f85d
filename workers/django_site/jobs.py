"""A Django project's app. In this folder: `broker-sched dev jobs:app`, then `python buy.py`."""

import contextlib
import os

import django
from django.apps import apps
from django.db import close_old_connections

from broker_sched import App
from broker_sched.hooks import hookimpl

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")


class Connections:
    @hookimpl
    @contextlib.contextmanager
    def wrap_execution(self, execution):
        """Closes stale connections in the job's thread, as Django does around a request."""
        close_old_connections()
        try:
            yield
        finally:
            close_old_connections()


app = App("store", include=["store.tasks"], plugins=[Connections()])

if not apps.app_configs:  # A worker imports this first; manage.py has begun the set-up itself.
    django.setup()
