"""Makes the `Request` through which Celery's own code sees a job and reports on it."""

import functools
from collections.abc import Callable
from typing import Any

from celery import Celery
from celery.utils.imports import symbol_by_name
from celery.worker.strategy import hybrid_to_proto2, proto1_to_proto2

_request_class = functools.cache(symbol_by_name)


def request_for(
    celery: Celery, message: Any, hostname: str, on_reject: Callable[..., None] | None = None
) -> Any:
    """Decodes a message of either protocol. Raises if the app does not accept or understand it."""
    payload, fields = message.payload, {}
    if isinstance(payload, dict):
        convert = hybrid_to_proto2 if "task" in message.headers else proto1_to_proto2
        body, headers, decoded, utc = convert(message, payload)
        fields = {"body": body, "headers": headers, "decoded": decoded, "utc": utc}
    if on_reject is not None:
        fields["on_reject"] = on_reject
    task = celery.tasks[fields.get("headers", message.headers)["task"]]
    return _request_class(task.Request)(message, app=celery, hostname=hostname, task=task, **fields)


def embed_of(request: Any) -> dict[str, Any]:
    """The rest of the request's canvas: its chain, chord, callbacks and error callbacks."""
    return request._payload[2] or {}
