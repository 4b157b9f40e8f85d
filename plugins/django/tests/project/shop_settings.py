import json
import os
from datetime import timedelta
from pathlib import Path

from broker_sched import Retry

GIVEN = json.loads(Path(os.environ["SHOP_CONFIG"]).read_text())
SQLITE = "django.db.backends.sqlite3"
BACKEND = "broker_sched_django.backend.BrokerSchedBackend"

SECRET_KEY = "only a test"
INSTALLED_APPS = ["shop", "legacy", "broker_sched_django"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": GIVEN["database"] | {"CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True},
    "brief": GIVEN["database"] | {"TEST": {"MIRROR": "default"}},
    "other": {"ENGINE": SQLITE, "NAME": "other.db", "TEST": {"NAME": "test-other.db"}},
    "memory": {"ENGINE": SQLITE, "NAME": "real.db"},
}
BROKER_SCHED = GIVEN["broker"] | {
    "NAME": "shop",
    "SUBMIT_TIMEOUT": timedelta(seconds=30),
    "HTTP_ALLOW_HOSTS": ["a.example.org", "b.example.org"],
    "EXCLUDE": ["legacy.tasks"],
    "INCLUDE": ["shop.extras:reports", "shop.extras"],
    "PLUGINS": ["shop.extras.Stamp"],
}
TASKS = {
    "default": {
        "BACKEND": BACKEND,
        "QUEUES": ["default", "mail"],
        "OPTIONS": {"OUTBOX": "default"},
    },
    "patient": {"BACKEND": BACKEND, "OPTIONS": {"RETRY": Retry(max_retries=1, delay=0)}},
    "hasty": {"BACKEND": BACKEND, "OPTIONS": {"TIMEOUT": 0.2}},
    "immediate": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
}
LOGGING = {
    "version": 1,
    "filters": {"job": {"()": "broker_sched.JobLogFilter"}},
    "formatters": {"shop": {"format": "SHOP [%(task)s] %(message)s"}},
    "handlers": {
        "all": {"class": "logging.StreamHandler", "formatter": "shop", "filters": ["job"]}
    },
    "root": {"handlers": ["all"], "level": "INFO"},
}
