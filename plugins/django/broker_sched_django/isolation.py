"""Keeps a test's jobs away from the project's real databases."""

import json

from broker_sched import GiveUp
from broker_sched.hooks import Execution, Publish, WorkerInfo, hookimpl
from broker_sched_django import under_test

_HEADER = "django-test-databases"


class DjangoTestIsolation:
    """The plugin that marks a test's jobs, and takes a test's child processes along."""

    @hookimpl
    def wrap_publish(self, publish: Publish) -> None:
        if names := under_test.replaced_names():
            for job in publish.jobs:
                job.headers[_HEADER] = json.dumps(names)

    @hookimpl
    def wrap_attempt(self, execution: Execution) -> None:
        """A test's ids would pick other rows in the real database."""
        if (names := execution.headers.get(_HEADER)) is None:
            return
        if not json.loads(names).items() <= under_test.current_names().items():
            raise GiveUp(
                "a test submitted this job, and this worker does not use that test's database: "
                "give the test sched_capture or sched_start"
            )

    @hookimpl
    def on_worker_start(self, worker: WorkerInfo) -> None:
        if under_test.is_active():
            url = worker.setting("url")
            broker = {"url": url.get_secret_value()} if url else {}
            under_test.hand_over(broker | {"namespace": worker.setting("namespace")})

    @hookimpl
    def on_worker_stop(self) -> None:
        under_test.end_handover()
