"""Answers Celery's remote control: `ping`, `revoke`, `inspect` and a program's own commands."""

import functools
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from celery.utils.collections import AttributeDict
from celery.utils.functional import maybe_list
from celery.worker import state
from celery.worker.control import Panel, nok
from kombu.mixins import ConsumerMixin

from broker_sched import BrokerSchedError, Client
from broker_sched_celery.envelope import CELERY_ID
from broker_sched_celery.listing import jobs_in
from broker_sched_celery.node import Node

log = logging.getLogger(__name__)

_NO_EVENTS = "the dashboard takes the place of events"
_NO_POOL = "start the worker with another --concurrency or --processes"
UNSUPPORTED = {
    "add_consumer": "start a worker with --queue",
    "autoscale": _NO_POOL,
    "cancel_consumer": "use `broker-sched queues pause`",
    "disable_events": _NO_EVENTS,
    "enable_events": _NO_EVENTS,
    "pool_grow": _NO_POOL,
    "pool_restart": _NO_POOL,
    "pool_shrink": _NO_POOL,
    "rate_limit": "use `broker-sched limits set`",
    "shutdown": "send the worker SIGTERM",
}
_START_SECONDS = 10
_POLL_SECONDS = 0.2


class RemoteControl(ConsumerMixin):
    """Listens on a thread and a connection of its own, and connects again if that is lost."""

    def __init__(self, node: Node, settings: Mapping[str, Any]) -> None:
        celery = node.app
        self.connection = celery.connection_for_read(heartbeat=celery.conf.broker_heartbeat)
        self._node = node
        self._client = Client(**settings)
        self._canceller = ThreadPoolExecutor(1, "broker-sched-celery-revokes")
        self._is_listening = threading.Event()
        self._thread = threading.Thread(
            target=self.run,
            kwargs={"safety_interval": _POLL_SECONDS},
            name="broker-sched-celery-control",
            daemon=True,
        )
        handlers = {
            **Panel.data,
            **{name: functools.partial(_refuse, name) for name in UNSUPPORTED},
            "revoke": self._with_our_part(Panel.data["revoke"]),
            "terminate": self._with_our_part(Panel.data["terminate"]),
            "revoke_by_stamped_headers": self._with_our_part(
                Panel.data["revoke_by_stamped_headers"]
            ),
            "scheduled": lambda *_, **__: [],  # Jobs with an eta wait in the store.
        }
        shared = AttributeDict(app=celery, hostname=node.hostname, consumer=node, tset=set)
        self._mailbox = celery.control.mailbox.Node(node.hostname, handlers=handlers, state=shared)

    def start(self) -> None:
        """Begins to listen, and learns from the other workers what has been revoked so far."""
        self._thread.start()
        self._is_listening.wait(_START_SECONDS)
        celery = self._node.app
        replies = celery.control.inspect(timeout=1).hello(self._node.hostname, list(state.revoked))
        for reply in filter(None, (replies or {}).values()):
            state.revoked.update(list(reply.get("revoked") or ()))

    def stop(self) -> None:
        self.should_stop = True
        self._thread.join(5 * _POLL_SECONDS)
        self._canceller.shutdown(cancel_futures=True)
        self._client.close()

    def get_consumers(self, _: object, channel: Any) -> list[Any]:
        self._mailbox.channel = channel
        return [self._mailbox.Consumer(channel=channel, callbacks=[self._on_command])]

    def on_consume_ready(self, *_: object, **__: object) -> None:
        self._is_listening.set()

    def _on_command(self, body: Any, message: Any) -> None:
        self._node.app.clock.forward()
        try:
            self._mailbox.handle_message(body, message)
        except Exception:
            log.exception("a command of Celery's remote control failed")

    def _with_our_part(self, handler: Callable[..., Any]) -> Callable[..., Any]:
        def revoke(shared: Any, **arguments: Any) -> Any:
            for request in list(state.requests.values()):
                request.terminate = functools.partial(_terminate, request)
            if ids := maybe_list(arguments.get("task_id")):
                self._canceller.submit(cancel_in_the_store, self._client, ids)
            return handler(shared, **arguments)

        return revoke


def cancel_in_the_store(client: Client, celery_ids: list[str]) -> None:
    """A job may wait there for longer than any worker lives to remember its revocation."""
    try:
        for celery_id in celery_ids:
            for job in jobs_in(client, ("scheduled", "waiting"), meta={CELERY_ID: celery_id}):
                client.request("jobs.cancel", {"id": job["id"]})
    except BrokerSchedError as error:
        log.warning("only the workers know of a revocation, and no server: %s", error)


def _terminate(request: Any, _: object, signal: object = None) -> None:
    if not hasattr(request, "kill_child"):
        log.warning("task %s goes on, since nothing can stop a thread", request.id)
        return
    try:  # First, or the observer of the cancel would tell Celery as well.
        type(request).terminate(request, SimpleNamespace(terminate_job=lambda *_: None), signal)
    finally:
        request.kill_child()


def _refuse(command: str, *_: object, **__: object) -> Any:
    return nok(f"broker-sched does not support {command}: {UNSUPPORTED[command]}")
