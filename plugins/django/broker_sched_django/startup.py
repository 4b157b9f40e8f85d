"""Brings a new process to where `manage.py` would have brought it."""

import json
import os
import sys

import django
from django.apps import apps

import broker_sched_django
from broker_sched import App
from broker_sched_django import under_test

_PATH = "BROKER_SCHED_DJANGO_PATH"


def variables() -> dict[str, str]:
    """Passes this process's `sys.path` on, which `manage.py` and `--pythonpath` may have changed.

    PYTHONPATH would also reach any other Python that a task starts.
    """
    return {_PATH: json.dumps([str(entry) for entry in sys.path])}


def set_django_up() -> App:
    """Sets Django up unless that has begun, and returns the project's app."""
    if not apps.loading and not apps.ready:
        given = json.loads(os.environ.get(_PATH, "[]"))
        sys.path[:] = dict.fromkeys([*given, *sys.path])
        under_test.join_parent()
        django.setup()
    return broker_sched_django.app
