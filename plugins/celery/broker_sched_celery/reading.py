"""Turns a message from one of Celery's queues into a job. It runs on the worker's loop."""

import hashlib
import math
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from celery import Celery
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu.exceptions import KombuError

from broker_sched import InvalidJob, Job, Priority
from broker_sched.hooks import ForeignMessage
from broker_sched_celery import arguments, limits
from broker_sched_celery.envelope import Envelope

_LONGEST_ID = 200
_USUAL_MAX_PRIORITY = 10
_IDENTIFYING = ("task", "retries", "replaced_task_nesting", "parent_id", "expires")
"""With the id and the body, these tell a message from the others of the same task id."""


class Reader:
    """Reads the messages of one queue."""

    def __init__(self, celery: Celery, queue: str, max_priority: int | None) -> None:
        self._celery = celery
        self._tasks = celery.tasks
        self._queue = queue
        self._max_priority = max_priority or _USUAL_MAX_PRIORITY
        self._has_rate_limits = not celery.conf.worker_disable_rate_limits

    def read(self, message: ForeignMessage) -> Job:
        envelope = Envelope(
            queue=self._queue,
            exchange=message.exchange,
            routing_key=message.routing_key,
            is_redelivered=message.is_redelivered,
            properties=message.properties,
            headers=message.headers,
            body=message.body,
        )
        fields, parts = message.headers, None
        if "task" in fields:
            parts = arguments.split(message.body, message.properties.get("content_type"), fields)
        else:
            fields = self._body_of_protocol_1(envelope)
        if parts is not None:
            envelope.body, envelope.embed = None, parts.embed
        name, celery_id = fields["task"], fields.get("id")
        if not (isinstance(name, str) and isinstance(celery_id, str) and celery_id):
            raise InvalidJob("a Celery message needs a task and an id, both as text")

        task = self._tasks.get(name)
        envelope.time_limits = limits.time_limits(task, fields.get("timelimit"))
        run_at = self._future_time(fields.get("eta"))
        waits = run_at is not None or bool(task and task.rate_limit and self._has_rate_limits)
        # A server takes a repeated id for a duplicate, but programs do send one message twice.
        suffix = secrets.token_hex(5) if waits else self._digest(fields, message.body)
        return Job(
            name,
            args=parts.args if parts else [],
            kwargs=parts.kwargs if parts else arguments.HIDDEN,
            id=f"{celery_id[:_LONGEST_ID]}.{suffix}",
            priority=self._priority(message.properties.get("priority")),
            timeout=limits.timeout(envelope.time_limits),
            run_at=run_at,
            meta=envelope.to_meta(celery_id),
        )

    def _body_of_protocol_1(self, envelope: Envelope) -> Mapping[str, Any]:
        try:
            body = envelope.message(self._celery, (), {}).decode()
        except KombuError as error:
            raise InvalidJob(f"it has no header `task`, and an unreadable body: {error}") from None
        if not isinstance(body, dict) or "task" not in body:
            raise InvalidJob(
                "it is no Celery message: neither its headers nor its body name a task"
            )
        return body

    def _future_time(self, eta: Any) -> str | None:
        if not eta:
            return None
        try:
            time = maybe_make_aware(maybe_iso8601(eta), self._celery.timezone)
        except (AttributeError, TypeError, ValueError):
            raise InvalidJob(f"its eta is no ISO 8601 time: {str(eta)[:60]!r}") from None
        return str(time.isoformat()) if time > datetime.now(UTC) else None

    def _digest(self, fields: Mapping[str, Any], body: bytes) -> str:
        text = repr([self._queue, *map(fields.get, _IDENTIFYING)])
        return hashlib.blake2b(text.encode() + body, digest_size=5).hexdigest()

    def _priority(self, given: int | None) -> int:
        """Celery's lowest is its default, so that is our default, and the rest lie above it."""
        share = min((given or 0) / self._max_priority, 1)
        return Priority.MEDIUM + math.ceil(share * (Priority.CRITICAL - Priority.MEDIUM))
