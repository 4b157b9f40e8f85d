"""What `INSTALLED_APPS` loads."""

from django.apps import AppConfig
from django.core import checks
from django.db.models.signals import post_migrate

from broker_sched_django import outbox, under_test
from broker_sched_django.checks import check_settings


class BrokerSchedConfig(AppConfig):
    name = "broker_sched_django"
    verbose_name = "broker-sched"

    def ready(self) -> None:
        under_test.real_names()  # Read now, before a test runner replaces them.
        checks.register(check_settings, "broker_sched")
        post_migrate.connect(outbox.prepare_test_table, sender=self)
