"""A client's connection on aio-pika, which may belong to the application."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import aio_pika
import aiormq
from aio_pika.abc import AbstractChannel, AbstractConnection
from yarl import URL

from broker_sched.amqp import errors, tls, topology
from broker_sched.amqp.connection import CLOSE_TIMEOUT, HEARTBEAT, OPEN_TIMEOUT, Connection
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.sizes import Batch, SizeGuard
from broker_sched.amqp.topology import Binding, Declaration, Exchange, Queue
from broker_sched.client.transport import DIRECT_REPLY, PendingRequests
from broker_sched.protocol.message import Message

_LIBRARY_ERRORS = (aiormq.AMQPError, OSError, EOFError, RuntimeError)
_CODES = {
    aiormq.ChannelAccessRefused: errors.ACCESS_REFUSED,
    aiormq.ChannelNotFoundEntity: errors.NOT_FOUND,
    aiormq.ChannelPreconditionFailed: errors.PRECONDITION_FAILED,
}


class _Connection(aio_pika.Connection):
    def __del__(self) -> None:
        # Even for one that never opened, aio-pika would make an event loop to close it on.
        if getattr(self, "transport", None) is not None:
            super().__del__()


class AioPikaTransport:
    def __init__(self, connection: AbstractConnection, *, is_ours: bool) -> None:
        self._connection = connection
        self._is_ours = is_ours
        self._is_broken = False
        self._channels: list[AbstractChannel] = []
        self._replies: tuple[Any, PendingRequests] | None = None
        self._opening = asyncio.Lock()
        self._sizes = SizeGuard(
            lambda batch: self._publish_on(self._publishing, batch), self._publish_apart
        )

    @classmethod
    async def connect(cls, url: str) -> "AioPikaTransport":
        tls_options = tls.read_url(url)
        parsed = URL(tls_options.url).update_query(
            {"auth": "external"} if tls_options.uses_external_auth else {}
        )
        try:
            connection = await aio_pika.connect(
                parsed.with_query({"heartbeat": HEARTBEAT, **parsed.query}),
                timeout=OPEN_TIMEOUT,
                ssl_context=tls_options.context,
                client_properties={"connection_name": "broker-sched client"},
                connection_class=_Connection,
            )
        except _LIBRARY_ERRORS as error:
            if "ACCESS_REFUSED" in str(error):
                raise errors.login_refused(url) from None
            if isinstance(error, aiormq.AuthenticationError):
                raise errors.mechanism_refused(url) from None
            if "Connection.OpenOk" in str(error):
                # aiormq drops the reason that came instead, so pika asks again and raises it.
                await (await Connection.open(url, "client")).close()
            raise errors.unreachable(url, str(error) or type(error).__name__) from None
        return await cls(connection, is_ours=True).start()

    async def start(self) -> "AioPikaTransport":
        try:
            self._publishing = await self._channel(on_return_raises=True)
        except BaseException:
            await self.close()
            raise
        return self

    @property
    def is_open(self) -> bool:
        return not (self._is_broken or self._publishing.is_closed)

    @property
    def version(self) -> tuple[int, ...]:
        return errors.read_version(self._publishing.connection.server_properties.get("version"))

    async def declare(self, declarations: list[Declaration]) -> None:
        await topology.declare(self._declare_on_one_channel, declarations)

    async def _declare_on_one_channel(self, declarations: list[Declaration]) -> None:
        channel = await self._channel(publisher_confirms=False)
        with _translate_errors():
            for item in declarations:
                await _declare(channel, item)

    async def publish(self, batch: Batch) -> None:
        await self._sizes.publish(batch)

    async def _publish_apart(self, batch: Batch) -> None:
        with _translate_errors():
            channel = await self._connection.channel(on_return_raises=True)
        try:
            await self._publish_on(await channel.get_underlay_channel(), batch)
        finally:
            with contextlib.suppress(ConnectionLost), _translate_errors():
                await asyncio.wait_for(channel.close(), CLOSE_TIMEOUT)

    async def _publish_on(self, channel: Any, batch: Batch) -> None:
        async def publish_one(index: int, message: Message) -> None:
            with _translate_errors():
                try:
                    await _send(channel, message)
                except aiormq.PublishError:
                    self._is_broken = True  # Starting over declares the missing part again.
                    raise ConnectionLost(f"no queue is bound to {message.exchange}") from None
                except aiormq.DeliveryError:
                    return  # A queue refused the message, so it stays unconfirmed.
            del batch.unconfirmed[index]

        sends = [publish_one(index, message) for index, message in batch.unconfirmed.items()]
        for result in await asyncio.gather(*sends, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def ask(self, request: Message) -> bytes:
        channel, pending = await self._reply_channel()
        with _translate_errors():
            return await pending.send_and_wait(request, lambda: _send(channel, request))

    async def is_blocked(self) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._publishing.connection.ready(), 0.01)
            return False
        return self.is_open

    def abort(self) -> None:
        self._is_broken = True

    async def close(self) -> None:
        for owned in [self._connection] if self._is_ours else self._channels:
            with contextlib.suppress(ConnectionLost), _translate_errors():
                await asyncio.wait_for(owned.close(), CLOSE_TIMEOUT)

    async def _channel(self, **options: Any) -> Any:
        """Opens a channel and returns aiormq's own, which a robust connection does not reopen."""
        with _translate_errors():
            channel = await self._connection.channel(**options)
            self._channels.append(channel)
            return await channel.get_underlay_channel()

    async def _reply_channel(self) -> tuple[Any, PendingRequests]:
        async with self._opening:
            if self._replies is None or self._replies[0].is_closed:
                channel = await self._channel(publisher_confirms=False)
                pending = PendingRequests()

                async def on_reply(message: Any) -> None:
                    pending.receive(message.header.properties, message.body)

                def on_closed(closed: asyncio.Future[Any]) -> None:
                    pending.fail_all(
                        _connection_lost(None if closed.cancelled() else closed.exception())
                    )

                channel.closing.add_done_callback(on_closed)
                with _translate_errors():
                    await channel.basic_consume(DIRECT_REPLY, on_reply, no_ack=True)
                self._replies = channel, pending
            return self._replies


async def _send(channel: Any, message: Message) -> None:
    await channel.basic_publish(
        message.body,
        exchange=message.exchange,
        routing_key=message.routing_key,
        properties=aiormq.spec.Basic.Properties(**message.properties),
        mandatory=not message.best_effort,
        wait=False,
    )


async def _declare(channel: Any, item: Declaration) -> None:
    match item:
        case Exchange(name, kind, arguments):
            await channel.exchange_declare(
                name, exchange_type=kind, durable=True, arguments=arguments
            )
        case Queue(name, arguments):
            await channel.queue_declare(name, durable=True, arguments=arguments)
        case Binding(source, destination, key, arguments, to_exchange):
            bind = channel.exchange_bind if to_exchange else channel.queue_bind
            await bind(destination, source, key, arguments=arguments)


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """Turns whatever aio-pika raises for a broken connection into `ConnectionLost`."""
    try:
        yield
    except _LIBRARY_ERRORS as error:
        raise _connection_lost(error) from None
    except asyncio.CancelledError:
        # aiormq also cancels the calls on a connection that it has lost.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise _connection_lost(None) from None


def _connection_lost(error: BaseException | None) -> ConnectionLost:
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), None)
    return ConnectionLost(str(error or "") or "the connection was lost", code)
