"""Log lines that carry the job's id, as text or JSON."""

import json
import logging
import re
import sys
import traceback
from datetime import UTC, datetime
from typing import Any

from broker_sched.model.masking import mask_urls
from broker_sched.tasks.context import CURRENT

STATE_COLOURS = {"succeeded": "green", "failed": "red", "running": "cyan", "retrying": "yellow"}

_INTERNAL_FILE = re.compile(r"importlib|contextlib|/broker_sched/")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escapes control characters, so that text can neither control a terminal nor forge a line."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.fields(record))

    def fields(self, record: logging.LogRecord) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": mask_urls(record.getMessage()),
        }
        if job := CURRENT.get(None):
            fields.update(job_id=job.id, task=job.task, attempt=job.attempt)
        fields.update(getattr(record, "sched_job", ()))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if fields.get("traceback"):
            fields["traceback"] = mask_urls(fields["traceback"])
        return fields


class _TextFormatter(_JsonFormatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = self.fields(record)
        line = f"{fields['time'][:23]}Z {record.levelname:<7} {record.name}"
        if "job_id" in fields:
            line += f" [{fields['task'] or '?'} {fields['job_id']} #{fields['attempt']}]"
        lines = [f"{line} {fields['message']}", *(fields.get("traceback") or "").splitlines()]
        return "\n    ".join(map(printable, lines))


def configure(level: str, style: str) -> None:
    """Logs to standard error, unless the app has set up logging itself."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter() if style == "json" else _TextFormatter())
    logging.basicConfig(level=level.upper(), handlers=[handler])
    # We report lost connections ourselves, in one line; at debug level these print credentials.
    for name in ("pika", "aiormq", "aio_pika"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    for name in ("alembic", "asyncio", "filelock", "watchfiles"):
        logging.getLogger(name).setLevel(logging.WARNING)


def explain(error: Exception) -> str:
    """Formats our error for a terminal, below the traceback of any user code that caused it."""
    lines = []
    if cause := error.__cause__:
        report = traceback.TracebackException.from_exception(cause)
        report.stack[:] = [f for f in report.stack if not _INTERNAL_FILE.search(f.filename)]
        lines = "".join(report.format()).splitlines()
    lines += f"Error: {error}".splitlines()
    return "\n".join(printable(mask_urls(line)) for line in lines)
