"""Connections and channels that wrap pika's callbacks in awaitables."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self

import pika
import pika.channel
from pika import exceptions
from pika.adapters.asyncio_connection import AsyncioConnection

from broker_sched import forks
from broker_sched.amqp import errors, ladder, tls, topology
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.framing import FastPathConnection
from broker_sched.amqp.quiet import silence_pika_on
from broker_sched.amqp.topology import Binding, Declaration, Exchange, Names, Queue
from broker_sched.model.errors import ConfigError
from broker_sched.settings import Settings

log = logging.getLogger(__name__)

HEARTBEAT = 10
OPEN_TIMEOUT = 5
CLOSE_TIMEOUT = 2

OnMessage = Callable[[Any, Any, pika.BasicProperties, bytes], None]


class Connection:
    """A connection to the broker. It never reconnects: `Reconnector` opens a new one."""

    def __init__(self, url: str, name: str) -> None:
        self.blocked: str | None = None
        """The broker's reason for blocking publishers, while a memory or disk alarm lasts."""
        self._loop = asyncio.get_running_loop()
        silence_pika_on(self._loop)
        self._opened: asyncio.Future[BaseException | None] = self._loop.create_future()
        self.closed: asyncio.Future[ConnectionLost] = self._loop.create_future()
        self.pika = FastPathConnection(
            _parameters(url, name),
            on_open_callback=lambda _: set_if_pending(self._opened, None),
            on_open_error_callback=self._on_closed,
            on_close_callback=self._on_closed,
            custom_ioloop=self._loop,
        )

    @classmethod
    async def open(cls, url: str, name: str) -> "Connection":
        self = cls(url, name)
        try:
            error = await self._opened
        except asyncio.CancelledError:
            self.abort()
            raise
        if error is not None:
            raise _open_error(url, error)
        if (sock := self.pika.socket) is not None:
            forks.keep_back_socket(sock)
        self.pika.add_on_connection_blocked_callback(self._on_alarm)
        self.pika.add_on_connection_unblocked_callback(self._on_alarm)
        return self

    @property
    def version(self) -> tuple[int, ...]:
        return errors.read_version((self.pika.server_properties or {}).get("version"))

    async def channel(self) -> "Channel":
        if not self.pika.is_open:
            raise ConnectionLost("the connection is closed")
        try:
            return await Channel(self.pika).opened()
        except exceptions.NoFreeChannels:
            raise ConnectionLost("the broker's channel_max allows no further channel") from None

    def needed_topology(self, settings: Settings, queues: Iterable[str]) -> list[Declaration]:
        names = Names(settings.namespace)
        core = topology.core(names, queues, settings.queue_type, self.version)
        fleet = topology.fleet(names, settings.queue_type, streams=settings.streams)
        return core + fleet + ladder.levels(names)

    async def declare(
        self, settings: Settings, queues: Iterable[str], *, if_allowed: bool = False
    ) -> None:
        """Declares all but the `HighLane`. `if_allowed` ignores a lack of permission to do so."""
        try:
            await self.declare_all(self.needed_topology(settings, queues))
        except ConnectionLost as lost:
            if not (if_allowed and lost.code == errors.ACCESS_REFUSED):
                raise errors.declaration_refused(lost) from None

    async def declare_all(self, declarations: list[Declaration]) -> None:
        await topology.declare(self._declare_on_one_channel, declarations)

    async def may_count(self, queue: str) -> bool:
        """Whether `ready_count` is allowed. On RabbitMQ 4.2.6 and 4.3.0 it needs `configure`."""
        channel = await self.channel()
        try:
            await channel.call(channel.pika.queue_declare, queue, passive=True)
        except ConnectionLost as lost:
            if lost.code == errors.ACCESS_REFUSED:
                return False
            raise
        channel.pika.close()
        return True

    async def _declare_on_one_channel(self, declarations: list[Declaration]) -> None:
        channel = await self.channel()
        for item in declarations:
            await channel.declare(item)
        channel.check_open()
        channel.pika.close()

    async def close(self) -> None:
        """Closes the connection. It sends its buffer first, unless the broker has blocked it."""
        try:
            if self.pika.is_open and not self.blocked:
                self.pika.close()
                await asyncio.wait([self.closed], timeout=CLOSE_TIMEOUT)
        finally:
            self.abort()
        await asyncio.wait([self.closed], timeout=CLOSE_TIMEOUT)

    def abort(self, why: str = "the connection was given up") -> None:
        self.pika.abort(why)

    def _on_alarm(self, _: object, frame: Any) -> None:
        self.blocked = getattr(frame.method, "reason", None)

    def _on_closed(self, _: object, error: BaseException) -> None:
        set_if_pending(self._opened, error)
        set_if_pending(self.closed, _as_connection_lost(error))


class Channel:
    def __init__(self, connection: AsyncioConnection) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: set[asyncio.Future[Any]] = set()
        self._opened = self._new_call()
        self.may_count = True
        """If not, `ready_count` makes its round trips in another way, and returns zero."""
        self.closed: asyncio.Future[ConnectionLost] = self._loop.create_future()
        self.pika: pika.channel.Channel = connection.channel(
            on_open_callback=lambda _: set_if_pending(self._opened, None)
        )
        _deliver_despite_bad_headers(self.pika)
        self.pika.add_on_close_callback(lambda _, error: self.fail(_as_connection_lost(error)))
        # The broker cancels a consumer whose queue is gone. Reconnecting declares the queue again.
        self.pika.add_on_cancel_callback(
            lambda _: self.fail(ConnectionLost("the broker cancelled a consumer"))
        )

    async def opened(self) -> "Channel":
        await self._opened
        return self

    @property
    def is_open(self) -> bool:
        return self.pika.is_open and not self.closed.done()

    def check_open(self) -> None:
        if self.closed.done():
            raise self.closed.result()
        if not self.pika.is_open:
            raise ConnectionLost("the channel is closing")

    async def until_lost(self) -> None:
        """Waits for the channel to close, and then raises the cause."""
        raise await asyncio.shield(self.closed)

    async def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls one of pika's channel methods, and returns the broker's answer."""
        self.check_open()
        answer = self._new_call()
        method(*args, callback=lambda frame: set_if_pending(answer, frame.method), **kwargs)
        return await answer

    async def consume(
        self,
        queue: str,
        on_message: OnMessage,
        prefetch: int,
        arguments: dict[str, Any] | None = None,
    ) -> str:
        await self.call(self.pika.basic_qos, prefetch_count=prefetch)
        answer = await self.call(self.pika.basic_consume, queue, on_message, arguments=arguments)
        return str(answer.consumer_tag)

    async def ready_count(self, queue: str) -> int:
        """Counts the messages that wait in a queue.

        A message that had left the queue for this channel has arrived when the call returns.
        """
        if not self.may_count:
            for _ in range(2):
                await self.call(self.pika.basic_qos)  # Each `consume` sets its own prefetch.
            return 0
        count = (await self.call(self.pika.queue_declare, queue, passive=True)).message_count
        # The answer overtakes deliveries that wait in the broker's channel; a second one cannot.
        await self.call(self.pika.queue_declare, queue, passive=True)
        return int(count)

    async def declare(self, item: Declaration) -> None:
        match item:
            case Exchange(name, kind, arguments):
                await self.call(
                    self.pika.exchange_declare, name, kind, durable=True, arguments=arguments
                )
            case Queue(name, arguments):
                await self.call(self.pika.queue_declare, name, durable=True, arguments=arguments)
            case Binding(source, destination, key, arguments, to_exchange):
                bind = self.pika.exchange_bind if to_exchange else self.pika.queue_bind
                await self.call(bind, destination, source, key, arguments)

    def fail(self, lost: ConnectionLost) -> None:
        """Marks the channel as closed, and fails every call that waits for an answer."""
        set_if_pending(self.closed, lost)
        for call in self._calls:
            if not call.done():
                call.set_exception(lost)

    def _new_call(self) -> asyncio.Future[Any]:
        answer: asyncio.Future[Any] = self._loop.create_future()
        self._calls.add(answer)
        answer.add_done_callback(self._calls.discard)
        return answer


Prepare = Callable[[Connection], Awaitable[None]]
"""Runs on each new connection before it is used, usually to declare the topology."""


class ChannelSession:
    """A connection with one channel on it. The two are opened and closed together."""

    def __init__(self, connection: Connection, channel: Channel) -> None:
        self.connection = connection
        self.channel = channel

    @classmethod
    async def open(cls, url: str, name: str, prepare: Prepare) -> Self:
        connection = await Connection.open(url, name)
        try:
            await prepare(connection)
            self = cls(connection, await connection.channel())
            await self._start()
        except BaseException:
            connection.abort()
            raise
        return self

    @property
    def is_open(self) -> bool:
        return self.channel.is_open

    async def close(self) -> None:
        await self.connection.close()

    async def _start(self) -> None:
        """Lets a subclass set up the newly opened channel."""


def set_if_pending(future: asyncio.Future[Any], value: object) -> None:
    if not future.done():
        future.set_result(value)


def _deliver_despite_bad_headers(channel: Any) -> None:
    """Stops pika from silently rejecting a message whose headers nest too deep.

    The job in the message's body may be valid all the same.
    """
    deliver = channel._on_deliver

    def on_deliver(method: Any, header: Any, body: bytes) -> None:
        if header.decode_error is not None:
            log.warning("a message's properties cannot be read, and are ignored")
            header.decode_error = None
        deliver(method, header, body)

    channel._on_deliver = on_deliver


def _parameters(url: str, name: str) -> pika.URLParameters:
    tls_options = tls.read_url(url)
    try:
        parameters = pika.URLParameters(tls_options.url)
    except (ValueError, TypeError, SyntaxError, OSError) as error:
        raise ConfigError(f"BROKER_SCHED_URL has a bad option: {error}") from None
    if tls_options.context is not None:
        parameters.ssl_options = pika.SSLOptions(tls_options.context, parameters.host)
    if tls_options.uses_external_auth:
        parameters.credentials = pika.credentials.ExternalCredentials()
    if parameters.heartbeat is None:
        parameters.heartbeat = HEARTBEAT
    parameters.socket_timeout = parameters.stack_timeout = OPEN_TIMEOUT
    parameters.client_properties = {"connection_name": f"broker-sched {name}"}
    return parameters


def _open_error(url: str, error: BaseException) -> Exception:
    # Only the cause is reliable: pika also reports a "probable" authentication error when a
    # broker that is stopping drops the handshake.
    if isinstance(error.__cause__, exceptions.ConnectionClosedByBroker):
        if error.__cause__.reply_code == errors.ACCESS_REFUSED:
            return errors.login_refused(url)
        if "NOT_ALLOWED" in error.__cause__.reply_text:
            return errors.connection_refused(url, error.__cause__.reply_text)
    if isinstance(error, exceptions.AuthenticationError):
        return errors.mechanism_refused(url)
    if isinstance(error, exceptions.IncompatibleProtocolError):
        return errors.unreachable(url, "it does not speak AMQP")
    return errors.unreachable(url, _root_cause(error))


def _root_cause(error: BaseException) -> str:
    """Returns the text of the innermost error. pika wraps a socket's in up to three layers."""
    inner = getattr(error, "exceptions", None) or [getattr(error, "exception", None), *error.args]
    for candidate in reversed(inner):
        if isinstance(candidate, BaseException):
            return _root_cause(candidate)
    return str(error) or type(error).__name__


def _as_connection_lost(error: BaseException) -> ConnectionLost:
    if isinstance(error, exceptions.ChannelClosedByBroker):
        return ConnectionLost(error.reply_text, error.reply_code)
    return ConnectionLost(getattr(error, "reply_text", None) or _root_cause(error))
