"""A delivery from a queue of another system, which a plugin reads as a job.

The job runs where it is delivered. From `read` on, the delivery has the job's own body and
properties, so whatever the worker publishes for it is an ordinary job. The server has no copy of
such a job, so its events carry the body.
"""

from typing import Any

import pika

from broker_sched.amqp.acks import Acks
from broker_sched.amqp.forwarding import fits_in_frame, forwarded
from broker_sched.hooks.queues import ForeignMessage, ForeignQueue
from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import identify, new_id
from broker_sched.model.priority import Priority
from broker_sched.model.states import Reason
from broker_sched.protocol.headers import ORIGIN, TRACEPARENT, traceparent_in
from broker_sched.protocol.message import JSON, Message
from broker_sched.worker.delivery import Delivery

_TRACESTATE = "tracestate"


class ForeignDelivery(Delivery):
    is_foreign = True

    def __init__(
        self,
        acks: Acks[Delivery],
        method: Any,
        source: ForeignQueue,
        properties: pika.BasicProperties,
        body: bytes,
    ) -> None:
        super().__init__(acks, method, source.queue, _properties_of_job(properties), body)
        self._source = source
        self._method = method
        self._own_properties = properties
        self._own_body = body

    def read(self, max_size: int) -> InvalidJob | None:
        try:
            job = self._source.read(self._as_subject())
            self.body = codec.encode(job)
        except InvalidJob as error:
            return self._refuse(error)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            return self._refuse(InvalidJob(f"a plugin failed to read the message: {cause}"))
        problem = super().read(max_size)
        self.job = self.job or job  # Observers get its `meta` even if it is too large.
        self.properties.priority = int((not problem and self.job.priority) or Priority.MEDIUM)
        return problem

    @property
    def fingerprint(self) -> tuple[object, ...]:
        return self._source.name, self._own_body, repr(forwarded(self._own_properties, {}))

    def as_it_came(self) -> Message | None:
        if self._own_properties.headers and not fits_in_frame(self._own_properties.headers):
            return None
        # Through its exchange, it would reach every other queue that is bound there once more.
        properties = forwarded(self._own_properties, {ORIGIN: self._origin()})
        return Message("", self._source.name, self._own_body, properties)

    def smaller_dead_letter(self, exchange: str) -> Message | None:
        properties = forwarded(self._own_properties, {"reason": str(Reason.TOO_LARGE)})
        properties |= {"message_id": self.id, "reply_to": None}
        return Message(exchange, self.queue, self._own_body, properties)

    def _origin(self) -> list[Any]:
        """The exchange and routing key with which the message was first published."""
        match (self._own_properties.headers or {}).get(ORIGIN):
            case [str(exchange), str() | bytes() as routing_key] if not self._method.exchange:
                return [exchange, routing_key]
        return [self._method.exchange, self._method.routing_key]

    def _as_subject(self) -> ForeignMessage:
        properties = {k: v for k, v in vars(self._own_properties).items() if v is not None}
        headers = properties.pop("headers", None) or {}
        exchange, routing_key = self._origin()
        if ORIGIN in headers:
            headers = {name: value for name, value in headers.items() if name != ORIGIN}
        return ForeignMessage(
            exchange=exchange,
            routing_key=routing_key,
            is_redelivered=self.is_redelivered,
            headers=headers,
            properties=properties,
            body=self._own_body,
        )

    def _refuse(self, problem: InvalidJob) -> InvalidJob:
        """Makes the message itself the dead letter, with the headers that may explain it."""
        self.properties.headers = self._own_properties.headers
        given_id, self.task_name, _ = identify(self.body, None)
        self.is_anonymous, self.id = given_id is None, given_id or new_id()
        return problem


def _properties_of_job(own: pika.BasicProperties) -> pika.BasicProperties:
    """Only the trace carries over. A `reply_to` would get our reply in another system's queue."""
    headers = {}
    if traceparent := traceparent_in(own.headers):
        headers[TRACEPARENT] = traceparent
        if isinstance(state := (own.headers or {}).get(_TRACESTATE), str):
            headers[_TRACESTATE] = state
    return pika.BasicProperties(content_type=JSON, headers=headers)
