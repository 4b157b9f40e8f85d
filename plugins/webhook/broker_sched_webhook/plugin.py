"""The plugin's hooks, which turn dead letters and failed runs into alerts."""

import logging
import threading
from typing import TYPE_CHECKING, Any

from broker_sched import RunStatus, State
from broker_sched.hooks import JobEvent, hookimpl
from broker_sched_webhook import alerts
from broker_sched_webhook.settings import PREFIX, load_settings

if TYPE_CHECKING:
    from broker_sched_webhook.sender import Sender

log = logging.getLogger("broker_sched.webhook")


class Webhook:
    """The webhook plugin. Its keyword arguments are settings, in lower case with no prefix."""

    def __init__(self, **settings: Any) -> None:
        self._settings = load_settings(settings)
        self._sender: Sender | None = None
        self._sender_lock = threading.Lock()

    @hookimpl
    def on_dead_letter(self, event: JobEvent) -> None:
        self._send(alerts.dead_letter(event))

    @hookimpl
    def on_run_finished(self, run: RunStatus) -> None:
        if run.state is State.FAILED:
            self._send(alerts.failed_run(run))

    @hookimpl
    def on_worker_start(self) -> None:
        if self._settings.url is None:
            log.info("%sURL is not set, so no alerts go there", PREFIX)

    @hookimpl
    def on_worker_stop(self) -> None:
        if self._sender is not None:
            self._sender.flush()

    def _send(self, alert: alerts.Alert) -> None:
        if self._settings.url is None:
            return
        with self._sender_lock:
            if self._sender is None:
                # Imported late, since every submitter loads this plugin and needs no httpx.
                from broker_sched_webhook.sender import Sender

                self._sender = Sender(self._settings)
        self._sender.add(alert)
