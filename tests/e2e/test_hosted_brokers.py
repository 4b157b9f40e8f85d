"""Brokers with the limits, policies and permissions that hosting providers document."""

import json
import re
import struct
from collections import Counter
from urllib.parse import urlsplit

import httpx
import pytest

from broker_sched import (
    BrokerUnavailable,
    ConfigError,
    InvalidJob,
    RequestFailed,
    RetryLater,
    SubmitUnconfirmed,
    Workflow,
    current_job,
)
from broker_sched.amqp import topology
from broker_sched.local.scratch import new_namespace
from tests.support.clients import either_client
from tests.support.lab import QUEUE_TYPE, ROOT, Lab, bare_channel, until
from tests.support.ports import free_port
from tests.support.proxy import Proxy

LIMIT = 524_288
LARGE = "x" * 600_000


class Provider:
    """A broker with Amazon MQ's limits, and the management API that a customer gets."""

    def __init__(self, broker, port):
        self.url = broker.url
        self.management_url = f"http://127.0.0.1:{port}"
        login = urlsplit(broker.url)
        self._auth = login.username, login.password

    def api(self, method, path, body=None):
        url = f"{self.management_url}/api/{path}"
        response = httpx.request(method, url, json=body, auth=self._auth, trust_env=False)
        return response.raise_for_status().json() if response.content else None

    def new_lab(self, folder):
        """A lab with a virtual host of its own, which it may give any policy."""
        name = new_namespace("test")
        self.api("PUT", f"vhosts/{name}")
        lab = Lab(self.url.replace("%2F", name), folder, name, removes_namespace=False)
        lab.callback(self.api, "DELETE", f"vhosts/{name}")
        return lab


@pytest.fixture(scope="module")
def provider(private_broker):
    port = free_port()
    config = f"""
        max_message_size = {LIMIT}
        consumer_max_per_channel = 10
        management.tcp.ip = 127.0.0.1
        management.tcp.port = {port}
        collect_statistics_interval = 200
    """
    plugins = {"RABBITMQ_ENABLED_PLUGINS": "rabbitmq_management"}
    with private_broker(config=config, variables=plugins) as broker:
        yield Provider(broker, port)


@pytest.fixture
def lab(provider, tmp_path):
    with provider.new_lab(tmp_path) as lab:
        yield lab


def findings(cli, *options):
    found = json.loads(cli("doctor", "--json", *options).stdout)
    return "\n".join(f"{f['verdict']} {f['check']}: {f['detail']}: {f['fix']}" for f in found)


# The size of a message


@either_client
def test_a_job_that_is_too_large_for_the_broker_fails_alone_and_by_name(lab, make):
    client = make(lab)
    sizes = {"a": 1, "big": 600_000, "b": 200_000, "c": 1, "bigger": 700_000, "d": 400_000}
    jobs = [{"task": "swallow", "id": name, "args": ["x" * size]} for name, size in sizes.items()]
    with pytest.raises(InvalidJob, match=r"job big is 600,\d+ bytes, over the broker's") as error:
        client.submit_many(jobs)
    assert isinstance(error.value, SubmitUnconfirmed)
    assert (error.value.ids, error.value.reason) == (["big", "bigger"], "too_large")
    with pytest.raises(InvalidJob, match=r"max_message_size of 524,288$"):
        client.submit("swallow", args=[LARGE])
    queue = lab.names.queue("default")
    assert [json.loads(lab.receive(queue)[1])["id"] for _ in range(4)] == ["a", "b", "c", "d"]
    assert lab.depth(queue) == 0


@either_client
def test_results_batches_and_answers_fit_or_fail_by_name(lab, make, cli):
    app = lab.app()

    @app.task(name="fill")
    def fill(size: int, ballast: str = ""):
        return "x" * size

    client, flow = make(lab), Workflow("w")
    flow.step("only", fill, 1, LARGE)
    with app.running():
        jobs = client.submit_many({"task": "fill", "args": [n % 9 * 50_000]} for n in range(36))
        status = lab.ended(client.submit("fill", args=[600_000]))
        assert (status["reason"], len(status["attempts"])) == ("invalid_result", 1)
        assert "over the broker's max_message_size" in status["error"]["message"]
        assert [len(job.result(30)) for job in jobs] == [n % 9 * 50_000 for n in range(36)]

        twice_half = client.submit("fill", args=[400_000, "y" * 400_000])
        assert len(twice_half.result(30)) == 400_000
        replies = lab.inbox()
        request = {"op": "jobs.get", "params": {"id": twice_half.id}}
        lab.publish(request, exchange=lab.names.control, reply_to=replies)
        assert "the answer is 800," in json.loads(lab.receive(replies)[1])["error"]["message"]

        lab.publish({"task": "fill", "args": [300_000, "y" * 300_000]}, reply_to=replies)
        assert json.loads(lab.receive(replies)[1])["state"] == "succeeded"
        with pytest.raises(RequestFailed, match=r"the request is 600,\d+ bytes"):
            client.submit_run(flow)
        assert "warning size: the broker takes messages of 524,288 bytes" in findings(cli)


def test_a_job_from_before_the_limit_was_lowered_holds_up_no_other(private_broker, tmp_path):
    with private_broker() as broker, Lab(broker.url, tmp_path) as lab:
        large = lab.client.submit("fail", args=[LARGE, 1])
        small = lab.client.submit("fail", args=["small", 1])
        for store in ("application:set_env(rabbit, ", "persistent_term:put("):  # 3.13, and 4.x.
            broker.rabbitmqctl("eval", f"{store}max_message_size, {LIMIT}).")
        letters = lab.inbox(lab.names.dead)
        worker = lab.worker()
        assert json.loads(lab.receive(letters)[1])["id"] == large.id
        lab.server()
        assert (small.result(30), worker.stop()) == (2, 0)
        assert lab.depth(lab.names.queue("default")) == 0


# Consumers, streams and unacknowledged messages


def test_a_worker_serves_more_queues_than_a_channel_may_have_consumers(lab):
    queues = [f"q{number}" for number in range(23)]
    worker = lab.fleet("--queue", ",".join(queues))
    jobs = [lab.client.submit("sleep", args=[queue, 0.01], queue=queue) for queue in queues * 3]
    assert [job.result(30) for job in jobs] == queues * 3
    assert lab.ended(lab.client.submit("segfault", queue="q22"))["reason"] == "crashed"
    assert (worker.stop(), "lost the broker" in worker.output) == (0, False)
    assert sorted(lab.started()) == sorted(
        queues * 3 + ["segfault"] * lab.started().count("segfault")
    )


def test_cancels_and_pauses_hold_with_no_stream(lab, provider):
    lab.settings["streams"] = "False"
    lab.cli("setup", "--queue", "mail")
    server = lab.server()
    cancelled = lab.client.submit("sleep", args=["cancelled"])
    paused = lab.client.submit("sleep", args=["paused"], queue="mail")
    assert cancelled.cancel() == "pending"
    lab.client.request("queues.pause", {"name": "mail"})

    worker = lab.worker("--queue", "default,mail")
    running = lab.client.submit("polite", args=["polite"])
    until(lambda: "polite" in lab.started())
    running.cancel()
    assert lab.ended(running)["state"] == "cancelled"
    assert lab.started() == ["polite"]
    lab.client.request("queues.resume", {"name": "mail"})
    assert paused.result(30) == "paused"
    assert lab.ended(lab.client.submit("kills.worker"))["reason"] == "crashed"
    assert "stream" not in {
        queue["type"] for queue in provider.api("GET", f"queues/{lab.namespace}")
    }

    for process in (worker, server):
        process.stop()
    lab.client.submit("sleep", args=["with no server"])
    lab.worker().says("earlier cancels and pauses are not known yet")
    until(lambda: "with no server" in lab.started())


def test_no_connection_holds_more_than_the_unacknowledged_messages_allowed(lab, provider):
    def held():
        channels = provider.api("GET", f"vhosts/{lab.namespace}/channels")
        by_connection = Counter()
        for channel in channels:
            # The broker lists a channel before it has gathered that channel's details.
            if connection := channel.get("connection_details"):
                by_connection[connection["name"]] += channel.get("messages_unacknowledged", 0)
        return max(by_connection.values(), default=0)

    lab.settings["max_unacked"] = 100
    server = lab.server()
    lab.client.request("jobs.list")  # The tracker is consuming.
    with server.frozen():
        lab.client.submit_many({"task": "gated", "args": [n]} for n in range(500))
        until(lambda: lab.depth(lab.names.tracker) < 500)
        assert lab.depth(lab.names.tracker) >= 400
    lab.worker("--concurrency", 300)
    until(lambda: len(lab.started()) >= 45)
    assert until(held) <= 100
    assert lab.depth(lab.names.queue("default")) >= 400
    lab.open_gate("open")
    until(lambda: lab.client.stats().counts.get("succeeded") == 500)


# Policies


def waiting_task(app, seconds):
    @app.task
    def later():
        if current_job().attempt == 1:
            raise RetryLater(seconds)

    return later


def waited(job):
    job.result(60)
    first, second = job.status().attempts
    return (second.started_at - first.finished_at).total_seconds()


def set_policy(provider, lab, **definition):
    policy = {"pattern": ".*", "apply-to": "queues", "definition": definition}
    provider.api("PUT", f"policies/{lab.namespace}/all", policy)


def ladder(provider, lab):
    queues = provider.api("GET", f"queues/{lab.namespace}")
    return [queue for queue in queues if ".retry." in queue["name"]]


def test_a_policys_ttl_makes_no_retry_early_and_doctor_finds_it(lab, provider, cli):
    set_policy(provider, lab, **{"message-ttl": 1000})
    app = lab.app()
    later = waiting_task(app, 3.2)
    with app.running():
        assert waited(later.submit()) >= 3.1
        until(lambda: lab.client.request("workers.list")["workers"][0]["early_retries"])
        # The management API shows a queue's policy only once the queue has sent statistics.
        until(lambda: any(q.get("effective_policy_definition") for q in ladder(provider, lab)))
        found = findings(cli, "--management-url", f"{provider.management_url}/#/queues")
    assert "problem retries: a wait of 3.2 s was over after" in found
    assert "came back to the workers before their time" in found
    assert re.search(r"problem policies: message-ttl = 1000 on \d+ queues", found), found


def test_a_ladder_that_a_policy_deleted_makes_no_retry_early_and_is_restored(lab, provider, cli):
    app = lab.app()
    later = waiting_task(app, 3.2)
    with app.running():
        assert "ok policies" in findings(cli, "--management-url", provider.management_url)
        set_policy(provider, lab, expires=1000)
        until(lambda: not ladder(provider, lab), 60)
        assert re.search("problem topology: .*a policy with `expires`", findings(cli))
        provider.api("DELETE", f"policies/{lab.namespace}/all")
        assert waited(later.options(priority="high").submit()) >= 3.1
        until(lambda: ladder(provider, lab))


def test_doctor_says_why_it_cannot_read_the_policies(lab, provider, cli):
    wrong = provider.management_url.replace("//", "//nobody:hunter2@")
    found = findings(cli, "--management-url", wrong)
    assert ("it answered 401" in found, "hunter2" in found) == (True, False)


# Limits of a virtual host


@either_client
def test_at_the_limit_of_connections_a_client_gives_the_reason_and_a_worker_waits(
    lab, provider, make
):
    provider.api("PUT", f"vhost-limits/{lab.namespace}/max-connections", {"value": 2})
    with bare_channel(lab.url), bare_channel(lab.url):
        with pytest.raises(BrokerUnavailable, match=r"connection limit \(2\) is reached"):
            make(lab, submit_timeout=2).submit("noop")
        worker = lab.start("worker", "sample:app").says("connection limit (2) is reached")
    worker.says("is ready")


def test_the_limit_of_queues_is_named_and_a_namespace_that_fitted_still_works(lab, provider):
    limit = f"vhost-limits/{lab.namespace}/max-queues"
    provider.api("PUT", limit, {"value": 2})
    with pytest.raises(ConfigError, match=r"takes no more queues .*queue limit in vhost"):
        lab.client.submit("noop")
    provider.api("PUT", limit, {"value": 27})
    assert "takes no more queues" in lab.cli("server").stderr
    provider.api("PUT", limit, {"value": 35})
    app = lab.app()
    later = waiting_task(app, 1.6)
    with app.running():
        assert waited(later.options(priority="high").submit()) >= 1.5
        assert len(provider.api("GET", f"queues/{lab.namespace}")) == 28 + 1  # The inbox.


def test_the_footprint_is_as_the_manual_says(lab, provider):
    lab.fleet()

    def names(kind):
        found = provider.api("GET", f"{kind}/{lab.namespace}")
        return [each["name"] for each in found if each["name"].startswith(lab.namespace)]

    # The server declares its marker in the background, perhaps after it is ready.
    until(lambda: lab.names.marker in names("exchanges"))
    page = (ROOT / "docs/hosted-brokers.md").read_text()
    count = len(names("queues")) - 1  # The worker's inbox comes on top.
    has_high_lane = provider.api("GET", "overview")["rabbitmq_version"][:3] in ("4.0", "4.1", "4.2")
    assert (f"| Queues | {count} on " if has_high_lane else f"and {count} on other") in page
    assert f"| Exchanges | {len(names('exchanges'))} " in page


# Other versions of RabbitMQ


@either_client
def test_a_queue_that_was_imported_without_its_consumer_timeout_is_used_as_it_is(lab, make):
    declarations = topology.core(lab.names, ["default"], QUEUE_TYPE, (4, 2))
    name = lab.names.queue("default")
    (queue,) = [each for each in declarations if getattr(each, "name", None) == name]
    del queue.arguments["x-consumer-timeout"]
    lab.channel.queue_declare(name, durable=True, arguments=queue.arguments)
    job = make(lab).submit("add", args=[1, 2])
    lab.fleet()
    assert job.result(30) == 3


def test_a_worker_that_may_not_count_a_queue_works(lab, provider):
    """The proxy turns passive declares into real ones, which need `configure` on any version."""

    def without_passive_flag(data):
        declare = re.escape(struct.pack(">HHH", 50, 10, 0))
        return re.sub(b"(" + declare + b".[\\w.-]+)\x01", b"\\1\x00", data, flags=re.DOTALL)

    provider.api("PUT", "users/worker", {"password": "secret", "tags": ""})
    permissions = {"configure": "^$", "read": ".*", "write": ".*"}
    provider.api("PUT", f"permissions/{lab.namespace}/worker", permissions)
    lab.cli("setup", "--queue", "mail")
    lab.server()
    with Proxy(re.sub("//.*@", "//worker:secret@", lab.url)) as proxy:
        proxy.rewrite = without_passive_flag
        worker = lab.worker("--queue", "default,mail", url=proxy.url)
        jobs = [
            lab.client.submit("sleep", args=[n], queue=("default", "mail")[n % 2])
            for n in range(50)
        ]
        assert [job.result(30) for job in jobs] == list(range(50))
        assert (worker.stop(), "lost the broker" in worker.output) == (0, False)
