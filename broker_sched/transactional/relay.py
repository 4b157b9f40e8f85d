"""Forwards the rows of a user's outbox table to the broker.

A row is deleted only after the broker's confirm, so after a crash it is forwarded again. It goes to
a server, which releases a job of one id only once.
"""

import logging
import time
from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Meta

from broker_sched.amqp.topology import Names
from broker_sched.client.submitting import JobMessage, check_headers
from broker_sched.client.sync import Client
from broker_sched.model import codec
from broker_sched.model.errors import (
    BrokerUnavailable,
    InvalidJob,
    SubmitUnconfirmed,
    TooLargeForBroker,
)
from broker_sched.model.job import DEFAULT_QUEUE, is_name, read_job
from broker_sched.model.limits import read_permits
from broker_sched.model.priority import Priority
from broker_sched.protocol.headers import LIMITS, MOST_HEADER_BYTES, PREFIX, SUBMITTED
from broker_sched.protocol.message import persistent
from broker_sched.settings import Settings
from broker_sched.transactional.table import DatabaseFailed, HeldRows, OutboxTable, Row

log = logging.getLogger("broker_sched.outbox")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_Number = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_HEADERS = codec.Reader(dict[str, str | _Number], "column `headers`")


def run(table: OutboxTable, client: Client, should_stop: Callable[[], bool]) -> None:
    """Forwards rows, through outages of the database and the broker, until it should stop."""
    pause = _FIRST_PAUSE
    while not should_stop():
        try:
            if not forward_some(table, client):
                table.wait_for_rows()
            pause = _FIRST_PAUSE
        except (DatabaseFailed, BrokerUnavailable, SubmitUnconfirmed) as error:
            part = "the database failed: " if isinstance(error, DatabaseFailed) else ""
            log.warning("%s%s; trying again in %g s", part, error, pause)
            time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)


def forward_some(table: OutboxTable, client: Client) -> int:
    """Deals with the oldest waiting rows, and returns how many there were."""
    settings = client._settings
    with table.hold(settings.max_job_size + MOST_HEADER_BYTES, 3 * settings.submit_timeout) as held:
        failure = _forward(held, client)
    if failure is not None:  # Only now, since what was confirmed must be deleted all the same.
        raise failure
    return len(held.rows)


def _forward(held: HeldRows, client: Client) -> Exception | None:
    messages: dict[int, JobMessage] = {}
    bad: dict[int, str] = {}
    for row in held.rows:
        try:
            messages[row.seq] = _message_of(row, client._settings)
        except ValueError as error:
            bad[row.seq] = str(error)
    failure: Exception | None = None
    unsent: set[str] = set()
    try:
        if messages:
            client._run(lambda session: session.submit(list(messages.values())))
    except TooLargeForBroker as error:
        unsent = set(error.ids)
        cause = "the job is over the broker's max_message_size"
        bad |= {seq: cause for seq, (job_id, _) in messages.items() if job_id in unsent}
    except SubmitUnconfirmed as error:
        failure, unsent = error, set(error.ids)
    except BrokerUnavailable as error:
        failure, unsent = error, {job_id for job_id, _ in messages.values()}
    held.settle([seq for seq, (job_id, _) in messages.items() if job_id not in unsent], bad)
    for seq, cause in bad.items():
        log.error("row %d is set aside: %s", seq, cause)
    return failure


def _message_of(row: Row, settings: Settings) -> JobMessage:
    """Raises `ValueError` for a row that can never be a job."""
    if row.job is None:
        raise InvalidJob(f"the job is over the limit of {settings.max_job_size:,} bytes")
    job = read_job(row.job, settings.max_job_size)
    job_id = job.id or row.id.decode()
    if not is_name(job_id) or (job.id is None and len(job_id.encode()) > 255) or "\0" in job_id:
        raise InvalidJob("the column `id` must be text of 1 to 255 bytes")
    if row.created_at is None or not 0 < row.created_at < 1e10:
        raise InvalidJob("the column `created_at` must be seconds since 1970")
    message = persistent(
        Names(settings.namespace).admit,
        job.queue or DEFAULT_QUEUE,
        row.job,
        priority=job.priority or int(Priority.MEDIUM),
        headers=_headers_of(row) | {SUBMITTED: int(row.created_at * 1000)},
        message_id=None if job.id else job_id,
    )
    return job_id, message


def _headers_of(row: Row) -> dict[str, str | int]:
    headers = _HEADERS.read(row.headers or b"{}", MOST_HEADER_BYTES)
    check_headers(headers)
    for name in headers.keys() - {LIMITS}:
        if name.startswith(PREFIX) or name in ("CC", "BCC"):
            raise InvalidJob(f"the header {name[:100]!r} is reserved")
    try:
        read_permits(str(headers.get(LIMITS, "[]")))
    except msgspec.DecodeError:
        raise InvalidJob(f"the header {LIMITS} is invalid") from None
    return headers
