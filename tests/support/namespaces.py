"""Lets one test after another use the same namespace, emptied of all but its retry ladder.

The ladder is forty quorum queues. To declare and delete them costs the broker more than most
tests do, and few tests send a message through more than the lowest of them.
"""

import contextlib

from pika.exceptions import ChannelClosedByBroker

from broker_sched.amqp import ladder, topology
from broker_sched.amqp.topology import Binding, Exchange, Names, Queue
from broker_sched.local.scratch import new_namespace, remove_namespace
from tests.support.lab import QUEUE_TYPE, QUEUES, bare_channel


class ReusedNamespace:
    def __init__(self, url):
        self.name = new_namespace("test")
        self._url = url
        self._names = Names(self.name)
        # It gets a copy of whatever enters a level. A level's own count would miss a message
        # that is on its way to the next.
        self._witness = f"{self.name}.witness"
        lanes = ladder.levels(self._names) + ladder.high_lane(self._names)
        self._bindings = [item for item in lanes if isinstance(item, Binding)]

    def __enter__(self):
        with bare_channel(self._url) as channel:
            channel.queue_declare(self._witness, durable=True)
            for item in ladder.levels(self._names):
                if isinstance(item, Exchange):
                    channel.exchange_declare(
                        item.name, item.type, durable=True, arguments=item.arguments
                    )
            for binding in self._bindings:
                channel.queue_bind(self._witness, binding.source, "", binding.arguments)
        return self

    def __exit__(self, *_):
        with bare_channel(self._url) as channel:
            channel.queue_delete(self._witness)
        remove_namespace(self._url, self.name, QUEUES)

    @contextlib.contextmanager
    def lent(self):
        try:
            yield self.name
        finally:
            with bare_channel(self._url) as channel:
                self._delete_all_but_the_ladder(channel)
                self._delete_the_used_levels(channel)
                channel.exchange_delete(self._names.marker)
                channel.queue_delete(self._names.notices_sink)
                with contextlib.suppress(ChannelClosedByBroker):  # It may still be exclusive.
                    channel.queue_delete(self._names.server)

    def _delete_all_but_the_ladder(self, channel):
        core = topology.core(self._names, QUEUES, QUEUE_TYPE, version=())
        for item in reversed(core + topology.fleet(self._names, QUEUE_TYPE)):
            if isinstance(item, Queue):
                channel.queue_delete(item.name)
            elif isinstance(item, Exchange):
                channel.exchange_delete(item.name)

    def _delete_the_used_levels(self, channel):
        """The next server or worker declares them again."""
        headers = set()
        while properties := channel.basic_get(self._witness, auto_ack=True)[1]:
            headers.update(properties.headers)
        used = [binding for binding in self._bindings if headers & binding.arguments.keys()]
        used.sort(key=lambda binding: int(binding.source.rpartition(".")[2]))
        for binding in reversed(used):  # Messages move down.
            channel.queue_delete(binding.destination)
        channel.queue_purge(self._witness)
