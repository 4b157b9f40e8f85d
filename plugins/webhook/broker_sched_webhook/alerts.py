"""What an alert says, and its signature by the Standard Webhooks scheme."""

import base64
import hmac
import json
import time
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from broker_sched import RunStatus, State
from broker_sched.hooks import JobEvent, mask

_LONGEST_MESSAGE = 500
_MOST_STEPS = 10


class Alert(NamedTuple):
    id: str
    subject: str
    """Names the job or run in log lines."""
    body: bytes


def dead_letter(event: JobEvent) -> Alert:
    data = _fields(event, "id", "task", "queue", "generation", "attempt", "reason", "trace_id")
    return _alert("job", event.finished_at, data | {"error": _error(event.error)})


def failed_run(run: RunStatus) -> Alert:
    failed = [step for step in run.steps if step.state is State.FAILED]
    steps = [
        _fields(step, "name", "job_id", "task", "reason") | {"error": _error(step.error)}
        for step in failed[:_MOST_STEPS]
    ]
    data = _fields(run, "id", "name", "schedule", "generation", "counts", "trace_id")
    return _alert("run", run.finished_at, data | {"failed_steps": steps})


def headers(alert: Alert, keys: Sequence[bytes]) -> dict[str, str]:
    """Signs an alert. Each try needs new headers, since receivers refuse an old timestamp."""
    now = str(int(time.time()))
    signed = f"{alert.id}.{now}.".encode() + alert.body
    signatures = (base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in keys)
    return {
        "content-type": "application/json",
        "user-agent": "broker-sched-webhook",
        "webhook-id": alert.id,
        "webhook-timestamp": now,
        "webhook-signature": " ".join(f"v1,{signature}" for signature in signatures),
    }


def _alert(kind: str, at: datetime | None, data: dict[str, Any]) -> Alert:
    timestamp = (at or datetime.now(UTC)).isoformat()
    body = json.dumps({"type": f"{kind}.failed", "timestamp": timestamp, "data": data})
    return Alert(f"msg_{uuid.uuid4().hex}", f"{kind} {data['id']!r}", body.encode())


def _fields(subject: object, *names: str) -> dict[str, Any]:
    return {name: getattr(subject, name) for name in names}


def _error(error: Any) -> dict[str, str] | None:
    if error is None:
        return None
    return {"type": error.type, "message": mask(error.message)[:_LONGEST_MESSAGE]}
