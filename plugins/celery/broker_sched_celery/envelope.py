"""What a job keeps of its Celery message, so that the message can be rebuilt wherever it runs."""

from collections.abc import Mapping, Sequence
from json import JSONDecoder
from typing import Any, Self

import kombu
import msgspec
from celery import Celery
from kombu.serialization import prepare_accept_content
from kombu.utils import json

from broker_sched import CurrentJob
from broker_sched_celery import limits
from broker_sched_celery.arguments import JSON

CELERY_ID = "celery_id"
"""The entry of `meta` by which operators find the jobs of a task id."""
_ENTRY = "celery_secret"
"""A status masks an entry of this name. Headers and the rest of a canvas hold arguments too."""
_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode_plain = JSONDecoder().decode
"""Several times as fast as kombu's, which looks at each object for a `__type__`."""


class Envelope(msgspec.Struct, kw_only=True, gc=False):
    queue: str
    """Celery's name of the queue that the message came from."""
    exchange: str
    routing_key: str | bytes
    is_redelivered: bool
    properties: Mapping[str, Any]
    headers: Mapping[str, Any]
    embed: str = "{}"
    """With the job's arguments, this is the message's body."""
    body: bytes | None = None
    """The whole body instead, if the job's arguments are hidden."""
    time_limits: limits.TimeLimits = None, None

    def to_meta(self, celery_id: str) -> dict[str, Any]:
        # As text, since kombu's JSON keeps the types of headers and a canvas may nest to any depth.
        # In a list, since `meta` would get a label for a text of its own.
        return {CELERY_ID: celery_id, _ENTRY: [_encode(msgspec.structs.astuple(self))]}

    @classmethod
    def from_meta(cls, meta: Mapping[str, Any]) -> Self | None:
        if _ENTRY not in meta:
            return None
        text = meta[_ENTRY][0]
        values = json.loads(text) if "__type__" in text else _decode_plain(text)
        return cls(**dict(zip(cls.__struct_fields__, values, strict=False)))

    @classmethod
    def of(cls, job: CurrentJob, celery: Celery) -> Self:
        """Makes one up for a job that was submitted by the task's name, with no Celery message."""
        if (envelope := cls.from_meta(job.meta)) is not None:
            envelope.is_redelivered |= job.attempt > 1
            return envelope
        queue = celery.conf.task_default_queue
        return cls(
            queue=queue,
            exchange="",
            routing_key=queue,
            is_redelivered=job.attempt > 1,
            properties={"content_type": JSON, "content_encoding": "utf-8", "delivery_mode": 2},
            headers={"lang": "py", "task": job.task, "id": job.id, "root_id": job.id, "retries": 0},
            time_limits=limits.time_limits(celery.tasks[job.task]),
        )

    def whole_body(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
        if self.body is not None:
            return self.body
        return msgspec.json.encode((args, kwargs, msgspec.Raw(self.embed)))

    def message(self, celery: Celery, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The message as Celery's worker would get it. It decodes only what the app accepts."""
        headers = dict(self.headers)
        return kombu.Message(
            body=self.whole_body(args, kwargs),
            content_type=self.properties.get("content_type"),
            content_encoding=self.properties.get("content_encoding"),
            delivery_info={
                "exchange": self.exchange,
                "routing_key": self.routing_key,
                "redelivered": self.is_redelivered,
            },
            properties={**self.properties, "application_headers": headers},
            headers=headers,
            accept=prepare_accept_content(celery.conf.accept_content),
        )
