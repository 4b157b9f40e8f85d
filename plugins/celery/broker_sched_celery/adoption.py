"""`adopt`: an `App` whose tasks, queues and schedules are those of a Celery app."""

import inspect
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from celery import Celery

from broker_sched import App, ConfigError, Retry
from broker_sched.hooks import QueueRegistry, WorkerInfo, hookimpl
from broker_sched_celery import beat as celery_beat
from broker_sched_celery import limits, queues, report
from broker_sched_celery.broker import broker_url
from broker_sched_celery.control import RemoteControl
from broker_sched_celery.endings import Endings
from broker_sched_celery.node import Node
from broker_sched_celery.running import task_function

log = logging.getLogger("broker_sched_celery")

_NOT_SETTINGS = inspect.signature(App).parameters.keys()
"""The arguments of `App` that a `Client` does not take."""


def adopt(
    celery: Celery,
    /,
    *,
    executor: Literal["thread", "process"] = "thread",
    beat: bool = True,
    **options: Any,
) -> App:
    """Returns an app that takes the place of `celery worker` and `celery beat`.

    `executor="process"` runs every task in a child process, as the prefork pool does. With
    `beat=False`, schedules stay with `celery beat`. `options` are those of `App`, whose `name` and
    `url` are the Celery app's own unless you give them.
    """
    celery = getattr(celery, "_get_current_object", lambda: celery)()  # Such as `current_app`.
    if not isinstance(celery, Celery):
        raise ConfigError(f"adopt takes a Celery app, not a {type(celery).__name__}")
    if executor not in ("thread", "process"):
        raise ConfigError(f'adopt: executor is "thread" or "process", not {executor!r}')
    return AdoptedApp(celery, executor, beat, options)


class AdoptedApp(App):
    def __init__(self, celery: Celery, executor: str, beat: bool, options: dict[str, Any]) -> None:
        options = {"name": celery.main, **options}
        if "url" not in options and (url := broker_url(celery)):
            options["url"] = url
        settings = {k: v for k, v in options.items() if k not in _NOT_SETTINGS}
        self._adoption = adoption = Adoption(celery, executor, beat, settings)
        endings = Endings(adoption.node, adoption.function)
        options["plugins"] = [*options.get("plugins", ()), adoption, endings]
        super().__init__(**options)
        self.on_load(lambda: adoption.add_to(self))
        self.on_worker_start(adoption.node.set_up)
        self.on_worker_stop(adoption.node.shut_down)


class Adoption:
    """The plugin that connects one Celery app to workers and servers."""

    def __init__(self, celery: Celery, executor: str, beat: bool, settings: dict[str, Any]) -> None:
        self.celery = celery
        self.executor = executor
        self.takes_beat = beat
        self.settings = settings
        self.node = Node(celery)
        self.function = task_function(self.node)
        self._has_schedules = self._is_test = False
        self._control: RemoteControl | None = None

    def import_tasks(self) -> None:
        self.celery.set_current()
        self.celery.set_default()  # A `shared_task` looks for its app on any thread.
        self.celery.loader.init_worker()
        self.celery.finalize()

    def add_to(self, app: App) -> None:
        celery = self.celery
        if broker_url(celery) is None:
            raise ConfigError(f"Celery's broker_url cannot be adopted: {report.NOT_RABBITMQ}")
        self.import_tasks()
        home = queues.home_queue(celery)
        for name, task in celery.tasks.items():
            limit = limits.rate_limit(celery, task)
            app.task(
                name=name,
                queue=home,
                retry=Retry(max_retries=0),  # Celery's policy applies, which sends a new message.
                timeout=limits.timeout(limits.time_limits(task)),
                executor=self.executor,
                limits=[limit] if limit else [],
            )(self.function)
        if self.takes_beat and not celery_beat.has_own_scheduler(celery):
            self._has_schedules = celery_beat.add_schedules(app, celery, lambda: self._is_test)

    def findings(self) -> list[report.Finding]:
        return report.findings(self.celery, executor=self.executor, takes_beat=self.takes_beat)

    @hookimpl
    def activate(self, role: str) -> None:
        if role == "server":
            self._warn_of_what_is_unsupported()

    @hookimpl
    def register_queues(self, registry: QueueRegistry) -> None:
        # Receivers of the worker's signals may add queues. Not on this thread, whose event loop
        # would keep them from using Django's ORM.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.node.set_up, registry.asked).result()
        self.node.queues = queues.register(self.celery, registry)
        # A test must neither send real tasks nor answer in place of real workers.
        self._is_test = registry.is_test
        if self._has_schedules:
            registry.add(celery_beat.tick_name(self.celery))

    @hookimpl
    def on_worker_start(self, worker: WorkerInfo) -> None:
        self._warn_of_what_is_unsupported()
        try:
            if self.celery.conf.worker_enable_remote_control and not self._is_test:
                self._control = RemoteControl(self.node, self.settings)
                self._control.start()
        finally:
            self.node.announce_ready(worker.concurrency)

    @hookimpl
    def on_worker_stop(self) -> None:
        if self._control is not None:
            self._control.stop()

    def _warn_of_what_is_unsupported(self) -> None:
        for finding in self.findings():
            if finding.verdict == report.UNSUPPORTED:
                log.warning("Celery's %s is not supported: %s", finding.subject, finding.detail)
