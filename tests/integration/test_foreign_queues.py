"""A plugin has a worker consume a queue of another system, and reads its messages as jobs."""

import asyncio
import threading

import pika
import pytest

from broker_sched import App, ConfigError, InvalidJob, Job, Retry
from broker_sched.hooks import hookimpl
from tests.support.lab import QUEUE_TYPE, bare_channel, until


class Lines:
    """Its messages are lines like `ID TASK WORD`."""

    def __init__(self, lab):
        self.name = f"{lab.namespace}-lines"
        self.seen = []
        self._lab = lab

    @hookimpl
    def register_queues(self, registry):
        registry.add_foreign(
            self.name,
            queue="other",
            read=self.read,
            declare=self.declare,
            is_quorum=QUEUE_TYPE == "quorum",
        )

    def read(self, message):
        self.seen.append(message)
        if message.headers.get("version") == 2:
            raise InvalidJob("version 2 is too new")
        job_id, task, word = message.body.decode().split()
        return Job(task, args=[word], id=job_id, delay=message.headers.get("delay"))

    def declare(self):
        with bare_channel(self._lab.url) as channel:
            channel.queue_declare(self.name, durable=True, arguments={"x-queue-type": QUEUE_TYPE})

    def send(self, line, **properties):
        self._lab.channel.basic_publish("", self.name, line, pika.BasicProperties(**properties))


@pytest.fixture
def lines(lab):
    plugin = Lines(lab)
    lab.callback(lab.channel.queue_delete, plugin.name)
    return plugin


def recorded(lab, job_id):
    until(lambda: lab.client.request("jobs.list", {"ids": [job_id]})["jobs"])
    return lab.ended(job_id)


def test_a_foreign_message_is_a_job_with_a_record_retries_and_waits(lab, lines):
    app, failures = lab.app(plugins=[lines], max_job_size=2000), [ValueError()]

    @app.task(name="shout", retry=Retry(delay=0.1))
    def shout(word):
        if word == "twice" and failures:
            raise failures.pop()
        return word.upper()

    with app.running():
        replies = lab.inbox()
        lines.send("a shout once", reply_to=replies, headers={"sched-attempt": 9})
        lines.send("b shout twice")
        lines.send("c shout later", headers={"delay": 1})
        lines.send("d shout " + "x" * 2000)
        lines.send("e shout new", headers={"version": 2})
        lines.send("nonsense")
        a, b, c, d = (recorded(lab, job_id) for job_id in "abcd")
        dead = until(lambda: (found := lab.client.request("dead.list")["jobs"])[2:] and found)

    assert (a["result"], a["queue"], a["attempt"]) == ("ONCE", "other", 1)
    assert a["job"]["args"] == ["once"]
    assert (b["result"], b["attempt"]) == ("TWICE", 2)
    assert (c["result"], c["run_at"] is None) == ("LATER", False)
    assert d["reason"] == "too_large"
    causes = " ".join(job["error"]["message"] for job in dead)
    assert "version 2 is too new" in causes
    assert "a plugin failed to read the message: ValueError" in causes
    assert (lab.depth(replies), lab.depth(lines.name)) == (0, 0)


def test_a_job_that_waits_for_a_slot_goes_back_to_its_own_queue_as_it_came(lab, lines):
    app, started, gate = lab.app(plugins=[lines]), threading.Event(), threading.Event()

    @app.task(name="hold")
    def hold(word):
        started.set()
        gate.wait(60)

    with app.running(concurrency=1):
        hold.submit("native")
        assert started.wait(30)
        lab.channel.queue_bind(lines.name, "amq.direct", lab.namespace)
        sent = pika.BasicProperties(headers={"ratio": 0.5}, reply_to="theirs")
        lab.channel.basic_publish("amq.direct", lab.namespace, b"a hold x", sent)
        properties, body = lab.receive(lines.name)
        gate.set()
        lines.seen.clear()
        lab.channel.basic_publish("", lines.name, body, properties)
        again = until(lambda: lines.seen)[0]
    assert (again.exchange, again.routing_key) == ("amq.direct", lab.namespace)
    assert "sched-origin" not in again.headers
    assert (body, properties.headers["ratio"], properties.reply_to) == (b"a hold x", 0.5, "theirs")


def test_a_queue_that_cannot_be_declared_stops_the_worker_with_the_cause(lab, lines):
    def declare():
        raise ConfigError("no permission")

    lines.declare = declare
    with pytest.raises(ConfigError, match="no permission"), lab.app(plugins=[lines]).running():
        pass


def test_a_plugin_cancels_an_attempt_with_no_server(lab):
    class Stopper:
        @hookimpl
        def wrap_attempt(self, execution):
            execution.cancel()

    app = lab.app(plugins=[Stopper()])

    @app.task(name="for_ever")
    async def for_ever():
        await asyncio.Event().wait()

    with app.running():
        assert lab.ended(for_ever.submit())["state"] == "cancelled"


def test_the_worker_of_the_test_kit_leaves_a_foreign_queue_alone(lab, sched_start):
    lines = Lines(lab)
    lines.declare()
    lab.callback(lab.channel.queue_delete, lines.name)
    lab.channel.basic_publish("", lines.name, b"real say hello")
    app = App(plugins=[lines])
    say = app.task(name="say", queue="other")(lambda word: word)
    sched_start(app)
    assert say.submit("test").result(30) == "test"
    left = lab.channel.queue_declare(lines.name, passive=True).method
    assert left.consumer_count == 0
    until(lambda: lab.depth(lines.name) == 1)
