"""What a plugin needs to have a worker consume further queues, also those of another system."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from broker_sched.model.errors import ConfigError
from broker_sched.model.job import Job, read_queue_name


class ForeignMessage(msgspec.Struct, kw_only=True, frozen=True, gc=False):
    """A message from a queue of another system, as the broker has delivered it."""

    exchange: str
    routing_key: str | bytes
    is_redelivered: bool
    properties: Mapping[str, Any]
    """The AMQP properties that are set, like `reply_to`, apart from the headers."""
    headers: Mapping[Any, Any]
    """Do not change them: several messages may share them."""
    body: bytes


class ForeignQueue(NamedTuple):
    name: str
    queue: str
    read: Callable[[ForeignMessage], Job]
    declare: Callable[[], object]
    is_quorum: bool


class QueueRegistry:
    """Takes the queues that plugins add to one worker."""

    def __init__(self, asked: Sequence[str], is_test: bool = False) -> None:
        self.is_test = is_test
        """Whether `sched_start` runs the worker. It then consumes no foreign queue, since that has
        no namespace and its messages are real."""
        self.asked = tuple(asked)
        """The queues that `--queue` names. With none, the worker takes those of its tasks."""
        self._added: list[str] = []
        self._foreign: dict[str, ForeignQueue] = {}

    def add(self, queue: str) -> None:
        """Has the worker consume one of our queues, whatever `--queue` says."""
        try:
            self._added.append(read_queue_name(queue))
        except ValueError as error:
            raise ConfigError(str(error)) from None

    def add_foreign(
        self,
        name: str,
        *,
        queue: str,
        read: Callable[[ForeignMessage], Job],
        declare: Callable[[], object],
        is_quorum: bool = False,
    ) -> None:
        """Has the worker consume the broker's queue `name`, and run its messages as jobs.

        The jobs belong to our queue `queue`, which the worker consumes too. They come back through
        it after any wait, and pausing it pauses both.

        `read` turns a message into a job, or raises `InvalidJob` to dead-letter it. It runs on the
        connection's loop, so it must not block. If it gives a redelivered message the same id, the
        job keeps one record. `declare` makes the queue exist. It runs on a thread, for each new
        connection.
        """
        if name in self._foreign:
            raise ConfigError(f"two plugins, or one twice, add the foreign queue {name!r}")
        self.add(queue)
        if not self.is_test:
            self._foreign[name] = ForeignQueue(name, self._added[-1], read, declare, is_quorum)
