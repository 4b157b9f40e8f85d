"""Answers the requests that come through the control exchange."""

import logging
from typing import Any

import msgspec
import pika

from broker_sched.amqp.connection import Channel
from broker_sched.amqp.publisher import Publisher
from broker_sched.amqp.sizes import TooLarge
from broker_sched.loops import BackgroundTasks
from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob, RequestFailed
from broker_sched.protocol.headers import OPERATOR, PARTS
from broker_sched.protocol.message import reply
from broker_sched.protocol.requests import OPERATIONS, Refusal, Request, Response
from broker_sched.server.operations import LARGEST_REQUEST, carry_out
from broker_sched.server.operations.context import CALLER, Caller, Context

log = logging.getLogger("broker_sched.server")

_PREFETCH = 64
_MOST_IN_PROGRESS = 10_000
_REQUEST = codec.Reader(Request, "request")


def _caller(request: pika.BasicProperties) -> Caller:
    """The broker vouches for a `user_id`. Nobody does for the name that a command gives."""
    if operator := (request.headers or {}).get(OPERATOR):
        return Caller(f"a command of {operator!r:.200}", request.headers, is_person=True)
    return Caller(f"AMQP user {request.user_id!r}" if request.user_id else "AMQP", request.headers)


class Responder:
    def __init__(
        self, channel: Channel, context: Context, publisher: Publisher, max_unacked: int
    ) -> None:
        self._prefetch = min(_PREFETCH, max_unacked)
        self._channel = channel
        self._context = context
        self._publisher = publisher
        self._in_progress = BackgroundTasks()

    async def run(self) -> None:
        try:
            await self._channel.consume(
                self._context.names.control, self._on_message, self._prefetch
            )
            await self._channel.until_lost()
        finally:
            await self._in_progress.cancel()

    def _on_message(
        self, _: object, method: Any, properties: pika.BasicProperties, body: bytes
    ) -> None:
        self._in_progress.start(self._serve(method.delivery_tag, properties, body))

    async def _serve(self, tag: int, properties: pika.BasicProperties, body: bytes) -> None:
        is_acked = False
        try:
            request = _REQUEST.read(body, LARGEST_REQUEST)
            # A read is acknowledged at once: it may wait long, and its client can ask again.
            # A change is acknowledged last, so that it outlives a crash.
            if request.op in OPERATIONS and OPERATIONS[request.op].reads_only:
                if len(self._in_progress) > _MOST_IN_PROGRESS:
                    raise RequestFailed("the server has too many open requests", "unavailable")
                self._ack(tag)
                is_acked = True
            CALLER.set(_caller(properties))
            result = await carry_out(self._context, request.op, bytes(request.params) or b"{}")
            response = Response(msgspec.Raw(codec.encode(result)))
        except InvalidJob as error:
            response = Response(error=Refusal("invalid_request", str(error)))
        except RequestFailed as error:
            response = Response(error=Refusal(error.code, str(error)))
        except Exception:
            log.exception("a request failed")
            response = Response(error=Refusal("internal", "the server failed; see its log"))
        if not self._channel.is_open:  # The broker gives a change to the next server.
            return
        if not is_acked:
            self._ack(tag)
        if properties.reply_to:
            await self._answer(properties, codec.encode(response))

    async def _answer(self, request: pika.BasicProperties, body: bytes) -> None:
        """Sends an answer that is too large for the broker in parts, if the client takes that."""
        address: tuple[Any, Any] = request.reply_to, request.correlation_id
        try:
            await self._publisher.send([reply(*address, body)])
            return
        except TooLarge as error:
            limit, refusal = error.limit, Refusal("invalid_request", f"the answer is {error}")
        if PARTS not in (request.headers or {}):
            await self._publisher.send([reply(*address, codec.encode(Response(error=refusal)))])
            return
        parts = [reply(*address, body[at : at + limit]) for at in range(0, len(body), limit)]
        for number, part in enumerate(parts, 1):
            part.properties["headers"] = {PARTS: [number, len(parts)]}
        await self._publisher.send(parts)

    def _ack(self, tag: int) -> None:
        if self._channel.is_open:
            self._channel.pika.basic_ack(tag)
