"""The injectors that purge and fill the jobs' queue.

Workers keep the queue nearly empty, so both pause it first.
"""

import contextlib
import json
import re
import time

from broker_sched import BrokerSchedError, RequestFailed
from broker_sched.protocol.message import is_anchor
from tests.faults.history import Purge
from tests.support.lab import bare_channel, until

_PURGED_AT_LEAST = 60
_MAX_LENGTH = 20
# The longest outlasts a submit's timeout.
_SECONDS_FULL = (0.5, 2, 4, 12)


def purge_queue(deployment, random):
    lab, queue = deployment.lab, deployment.lab.names.queue("default")
    with bare_channel(lab.url) as channel:
        # It gets a copy of all that enters the queue, so the store is not asked what was purged.
        witness = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(witness, lab.names.route, "default")
        deployment.until_recovered()  # Takes out what had entered before.
        with _paused(lab, channel):
            possible = _take_ids(channel, witness)
            until(lambda: _inspect(channel, witness).message_count >= _PURGED_AT_LEAST)
            certain = _take_ids(channel, witness)
            # A copy may reach the witness a moment before the job reaches its queue.
            until(lambda: _inspect(channel, witness).message_count >= _PURGED_AT_LEAST / 3)
            channel.queue_purge(queue)
            at = time.time()
            possible |= certain | _take_ids(channel, witness)
    deployment.history.purges.append(Purge(at, certain, possible))


def fill_queue(deployment, random):
    """Limits the queue's length, and checks that a timed job of another queue runs meanwhile."""
    lab, node = deployment.lab, deployment.nodes[0]
    pattern = f"^{re.escape(lab.names.queue('default'))}$"
    refuse = {"overflow": "reject-publish"}
    other_worker = lab.worker("--queue", "other", app="ledgered:app")
    with bare_channel(lab.url) as channel, _paused(lab, channel):
        # A classic queue that gets both at once first drops its oldest jobs down to the length.
        for policy in map(json.dumps, (refuse, refuse | {"max-length": _MAX_LENGTH})):
            node.rabbitmqctl("-q", "set_policy", "--apply-to", "queues", "full", pattern, policy)
        # Each server has a relay of its own, and any of them could be held up.
        until(lambda: lab.client.request("server.get")["refusing"], 60)
        time.sleep(random.choice(_SECONDS_FULL))
        try:
            for _ in range(2 * len(deployment.servers)):
                lab.client.submit("plain", queue="other", delay=0.1).result(20)
        except BrokerSchedError as error:
            deployment.history.breaches.append(("a full queue held up another", repr(error)))
    node.rabbitmqctl("-q", "clear_policy", "full")  # Only now, so that retries meet it too.
    other_worker.stop()


@contextlib.contextmanager
def _paused(lab, channel):
    _tell_workers(lab, "queues.pause")
    until(lambda: not _inspect(channel, lab.names.queue("default")).consumer_count, 60)
    yield
    _tell_workers(lab, "queues.resume")


def _tell_workers(lab, op):
    """The first notice after a partition may wait until its server gives up on the confirm."""

    def is_told():
        try:
            return lab.client.request(op, {"name": "default"})
        except RequestFailed as error:
            if error.code != "unavailable":
                raise

    until(is_told, 60)


def _inspect(channel, queue):
    return channel.queue_declare(queue, passive=True).method


def _take_ids(channel, queue):
    count = _inspect(channel, queue).message_count
    messages = [channel.basic_get(queue, auto_ack=True) for _ in range(count)]
    jobs = [(props, body) for _, props, body in messages if not is_anchor(props.type, body)]
    return {props.message_id or json.loads(body)["id"] for props, body in jobs}
