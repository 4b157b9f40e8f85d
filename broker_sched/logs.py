"""Log lines that carry the job's id, as text or JSON."""

import json
import logging
import re
import sys
import time
import traceback
from datetime import UTC, datetime
from typing import Any

from broker_sched.model.job_log import LONGEST_LINE, Line
from broker_sched.model.masking import mask_text
from broker_sched.model.outcome import clip
from broker_sched.tasks.context import CURRENT

STATE_COLOURS = {"succeeded": "green", "failed": "red", "running": "cyan", "retrying": "yellow"}

_INTERNAL_FILE = re.compile(r"importlib|contextlib|/broker_sched/")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escapes control characters, so that text can neither control a terminal nor forge a line."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class JobLogFilter(logging.Filter):
    """Gives each record the attributes `job_id`, `task` and `attempt`, for a format to use.

    Add it to a handler. Outside a job they are "-".
    """

    def filter(self, record: logging.LogRecord) -> bool:
        job = _job_of(record)
        for name in ("job_id", "task", "attempt"):
            vars(record).setdefault(name, job.get(name) or "-")
        return True


class _JobLogCapture(logging.Handler):
    """Gives each line that a task logs to the task's job, whose record keeps it."""

    def __init__(self) -> None:
        super().__init__()
        self._workers = 0

    def attach(self) -> None:
        """Joins the handlers at which records end up.

        A logger that has none stays so, since `basicConfig` and Python's last resort look for that.
        """
        self._workers += 1
        for logger in _all_loggers():
            if logger.handlers and (logger is logging.root or not logger.propagate):
                logger.addHandler(self)

    def detach(self) -> None:
        """Leaves the loggers, once the last worker of this process has."""
        self._workers -= 1
        for logger in [] if self._workers else _all_loggers():
            logger.removeHandler(self)

    def handle(self, record: logging.LogRecord) -> bool:
        """It takes no lock, since a child process sends each line to its worker from here."""
        job = CURRENT.get(None)
        if job is None or job._log is None or job._is_in_fork:
            return False
        try:
            text = self.format(record)
        except Exception:  # The handler beside this one reports it.
            return False
        # Masked before the cut, which could part a secret from its name.
        text = clip(mask_text(text), LONGEST_LINE)
        job._log(Line(time.time(), clip(record.levelname, 20), clip(str(record.name), 200), text))
        return True


capture = _JobLogCapture()


def _all_loggers() -> list[logging.Logger]:
    known = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(each for each in known if isinstance(each, logging.Logger))]


def log_about_job(
    log: logging.Logger, level: int, job: dict[str, Any], text: str, trace: str | None
) -> None:
    """Logs a line about a job from outside it. `job` has its `job_id`, `task` and `attempt`.

    The record is complete and safe for any handler, since the app may have set up its own.
    """
    if not log.isEnabledFor(level):
        return
    fields = job | {"message": mask_text(text)}
    line = printable(f"{_label(job)} {fields['message']}")
    record = log.makeRecord(log.name, level, __file__, 0, line, (), None)
    if trace:
        fields["traceback"] = mask_text(trace)
        record.exc_text = "\n".join(map(printable, fields["traceback"].splitlines()))
    record.sched_job = fields
    log.handle(record)


def _job_of(record: logging.LogRecord) -> dict[str, Any]:
    if (given := getattr(record, "sched_job", None)) is not None:
        return dict(given)
    job = CURRENT.get(None)
    return {"job_id": job.id, "task": job.task, "attempt": job.attempt} if job else {}


def _label(job: dict[str, Any]) -> str:
    return f"[{job['task'] or '?'} {job['job_id']} #{job['attempt']}]"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.fields(record))

    def fields(self, record: logging.LogRecord) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": mask_text(record.getMessage()),
            **_job_of(record),
        }
        if record.exc_info:
            fields["traceback"] = mask_text(self.formatException(record.exc_info))
        return fields


class _TextFormatter(_JsonFormatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = self.fields(record)
        line = f"{fields['time'][:23]}Z {record.levelname:<7} {record.name}"
        if "job_id" in fields:
            line += f" {_label(fields)}"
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
    enable_ours()


def enable_ours() -> None:
    """Undoes `disable_existing_loggers` for our loggers, which are older than the app's set-up."""
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] == "broker_sched":
            logging.getLogger(name).disabled = False


def explain(error: Exception) -> str:
    """Formats our error for a terminal, below the traceback of any user code that caused it."""
    lines = []
    if cause := error.__cause__:
        report = traceback.TracebackException.from_exception(cause)
        report.stack[:] = [f for f in report.stack if not _INTERNAL_FILE.search(f.filename)]
        lines = "".join(report.format()).splitlines()
    lines += f"Error: {error}".splitlines()
    return "\n".join(printable(mask_text(line)) for line in lines)
