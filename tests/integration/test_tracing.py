import json
import secrets
import sys
import textwrap
from urllib.parse import urlsplit

import pytest

from broker_sched.demo.tour import NINE_JOBS
from tests.support.httpd import Httpd
from tests.support.jaeger import Jaeger
from tests.support.lab import Lab, until
from tests.support.otlp import Collector

CALLER = "00f067aa0ba902b7"
SECRET = "hunter2-s3cr3t"
NINE_JOB_WORKFLOW = {
    "name": "nine-jobs",
    "steps": {
        name: {"task": "sleep", "args": [name, 0.1], "after": list(parents)}
        for name, parents in NINE_JOBS.items()
    },
}


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def fleet(broker_url, tmp_path_factory, collector):
    """Its processes trace. `fleet.client`, in this process, does not."""
    with Lab(broker_url, tmp_path_factory.mktemp("tracing")) as lab:
        lab.variables = collector.variables
        lab.fleet(app="traced:app", http_allow_hosts="127.0.0.1")
        yield lab


def publish(lab, job, flags="01", spell=str, **headers):
    """As a program in another language does. Returns the job's final status and the trace id."""
    trace_id, job = secrets.token_hex(16), job | {"id": secrets.token_hex(8)}
    lab.publish(job, headers=headers | {"traceparent": spell(f"00-{trace_id}-{CALLER}-{flags}")})
    return lab.ended(job["id"]), trace_id


def request(lab, op, params):
    """Returns the result and the trace id."""
    trace_id, inbox = secrets.token_hex(16), lab.inbox()
    headers = {"traceparent": f"00-{trace_id}-{CALLER}-01"}
    lab.publish(
        {"op": op, "params": params}, "", lab.names.control, reply_to=inbox, headers=headers
    )
    return json.loads(lab.receive(inbox)[1])["result"], trace_id


def python(lab, program):
    done = lab.run(sys.executable, "-c", textwrap.dedent(program))
    assert done.returncode == 0, done.stderr
    return done


def ended_run(lab, run_id):
    def final():
        status = lab.client.request("runs.get", {"id": run_id, "wait": 2})
        return status["finished_at"] and status

    return until(final)


def tree(spans):
    """Each span as its name and its parent's."""
    names = {span.id: span.name for span in spans} | {CALLER: "caller", None: None}
    return sorted(((span.name, names[span.parent]) for span in spans), key=str)


def attempts(spans):
    return [span for span in spans if span.kind == "CONSUMER"]


def test_a_trace_leads_from_the_callers_span_through_every_attempt(fleet, collector):
    program = """
        import asyncio
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider, export
        from broker_sched import AsyncClient, Client

        provider = TracerProvider(resource=Resource({"service.name": "shop"}))
        provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
        span = trace.get_tracer("shop").start_as_current_span
        flow = {"name": "one", "steps": {"a": {"task": "noop"}}}

        async def main():
            async with AsyncClient() as client:
                with span("async"):
                    print((await client.submit("noop")).id, (await client.submit_run(flow)).id)

        with Client() as client:
            with span("checkout"):
                print(client.submit("fail", args=["x", 2]).id)
            with span("report"):
                print(client.submit_run(flow).id)
        asyncio.run(main())
    """
    job_id, run_id, async_job_id, async_run_id = python(fleet, program).stdout.split()
    checkout, sent, *rest = collector.trace(fleet.ended(job_id)["trace_id"], 8)
    assert (checkout.name, sent.name, sent.kind) == ("checkout", "publish default", "PRODUCER")
    assert (sent.parent, sent.service) == (checkout.id, "shop")
    shared = {
        "messaging.system": "rabbitmq",
        "messaging.destination.name": f"{fleet.names.jobs}:default",
        "server.address": urlsplit(fleet.url).hostname,
        "server.port": urlsplit(fleet.url).port,
        "messaging.rabbitmq.destination.routing_key": "default",
        "messaging.message.id": job_id,
        "broker_sched.task": "fail",
    }
    operation = "messaging.operation.name", "messaging.operation.type"
    assert sent.attributes == shared | dict(zip(operation, ["publish", "send"], strict=True))
    for number, (attempt, task) in enumerate(zip(rest[::2], rest[1::2], strict=True), 1):
        error = {"error.type": "ValueError"} if number < 3 else {}
        own = dict.fromkeys(operation, "process") | {"broker_sched.attempt": number}
        own["messaging.destination.name"] = f"{fleet.names.route}:default"
        assert attempt.attributes == shared | own | error
        assert (attempt.name, attempt.kind) == ("process default", "CONSUMER")
        assert (attempt.parent, attempt.service) == (sent.id, "broker-sched-worker")
        assert (task.name, task.parent) == ("fail", attempt.id)
        assert attempt.has_failed == task.has_failed == bool(error)
    assert rest[0].events["exception"]["exception.message"] == "attempt 1 of x"
    assert "sample.py" in rest[0].events["exception"]["exception.stacktrace"]

    assert ("run one", "report") in tree(collector.trace(ended_run(fleet, run_id)["trace_id"], 4))
    trace_id = fleet.ended(async_job_id)["trace_id"]
    assert ended_run(fleet, async_run_id)["trace_id"] == trace_id
    assert {("publish default", "async"), ("run one", "async")} < set(
        tree(collector.trace(trace_id, 7))
    )


def test_the_variables_alone_make_a_command_trace(fleet, collector):
    job_id = fleet.cli("submit", "noop").stdout.strip()
    sent, attempt, _ = collector.trace(fleet.ended(job_id)["trace_id"], 3)
    assert (sent.service, sent.parent, attempt.parent) == ("broker-sched-client", None, sent.id)


@pytest.mark.parametrize("executor", ["thread", "asyncio", "process"])
def test_a_tasks_own_spans_join_a_foreign_trace(fleet, collector, executor):
    task = f"query.{executor}"
    status, trace_id = publish(fleet, {"task": task}, baggage="tenant=acme")
    assert (status["trace_id"], status["result"][1]) == (trace_id, "acme")
    assert status["worker"].endswith(f":{status['result'][0]}") == (executor != "process")
    assert set(tree(collector.trace(trace_id, 3))) == {
        ("process default", "caller"),
        (task, "process default"),
        ("query", task),
    }


@pytest.mark.parametrize("spell", [str.encode, str.upper, " {}\r\n".format])
def test_other_spellings_of_a_traceparent(fleet, collector, spell):
    status, trace_id = publish(fleet, {"task": "noop"}, spell=spell)
    assert (status["trace_id"], collector.trace(trace_id, 2)[0].parent) == (trace_id, CALLER)


@pytest.mark.parametrize("spell", [len, lambda _: b"\xff", lambda _: f"00-{0:032}-{CALLER}-01"])
def test_with_no_usable_traceparent_the_first_attempt_starts_the_trace(fleet, collector, spell):
    status, _ = publish(fleet, {"task": "fail", "args": ["x", 1]}, spell=spell, baggage=b"\xff=")
    first, second = attempts(collector.trace(status["trace_id"], 4))
    assert (first.parent, second.parent) == (None, first.id)


def test_jobs_with_equal_properties_and_no_traceparent_get_a_trace_each(fleet):
    ids = [secrets.token_hex(8) for _ in range(3)]
    for job_id in ids:
        fleet.publish({"task": "noop", "id": job_id})
        fleet.ended(job_id)
    assert len({fleet.ended(job_id)["trace_id"] for job_id in ids}) == 3


def test_what_the_caller_did_not_sample_is_not_sent(fleet, collector):
    queried, first = publish(fleet, {"task": "query.thread"}, flags="00", baggage="tenant=acme")
    submitted, second = publish(fleet, {"task": "submits"}, flags="02")
    assert (queried["trace_id"], queried["result"][1]) == (first, "acme")
    assert fleet.ended(submitted["result"])["trace_id"] == second
    collector.trace(publish(fleet, {"task": "noop"})[1], 2)
    assert collector.trace(first, 0) == collector.trace(second, 0) == []


def test_a_job_that_a_task_submits_stays_in_the_trace(fleet, collector):
    status, trace_id = publish(fleet, {"task": "submits"})
    assert fleet.ended(status["result"])["trace_id"] == trace_id
    assert {("publish default", "submits"), ("process default", "publish default")} < set(
        tree(collector.trace(trace_id, 5))
    )


@pytest.mark.parametrize(
    ("job", "count"),
    [
        ({"task": "noop", "delay": 0.1}, 1),
        ({"task": "noop", "key": "once"}, 1),
        ({"task": "rated", "args": ["x", 1]}, 2),
    ],
)
def test_a_trace_outlasts_a_wait_in_the_store(fleet, collector, job, count):
    status, trace_id = publish(fleet, job)
    assert status["trace_id"] == trace_id
    assert [s.parent for s in attempts(collector.trace(trace_id, 2 * count))] == [CALLER] * count


def test_a_replay_stays_in_the_trace(fleet, collector):
    status, trace_id = publish(fleet, {"task": "fail.unless", "args": ["replay"]})
    fleet.open_gate("replay")
    until(lambda: fleet.client.request("dead.replay", {"ids": [status["id"]]})["count"])
    assert [s.has_failed for s in attempts(collector.trace(trace_id, 4))] == [True, False]


def test_a_timeout_fails_the_span_of_a_child_that_is_killed(fleet, collector):
    job = {"task": "in.child", "args": ["never"], "timeout": 0.1, "max_retries": 0}
    (attempt,) = collector.trace(publish(fleet, job)[1], 1)
    assert (attempt.has_failed, attempt.attributes["error.type"]) == (True, "Timeout")


def test_a_server_submits_in_its_callers_trace(fleet, collector):
    _, trace_id = request(fleet, "jobs.submit", {"task": "noop"})
    sent, attempt, _ = collector.trace(trace_id, 3)
    assert (sent.service, sent.parent, attempt.parent) == ("broker-sched-server", CALLER, sent.id)


def test_an_http_call_carries_the_trace_on_and_shows_no_secret(fleet, collector):
    answers = iter([503, 200])
    with Httpd(
        lambda r: (next(answers), {"Retry-After": 0}, r.headers["Authorization"].encode())
    ) as site:
        url = site.url.replace("//", f"//me:{SECRET}@") + f"/hook?token={SECRET}#{SECRET}"
        call = {"url": url, "bearer_token": SECRET, "payload": {"card": SECRET}}
        _, trace_id = publish(fleet, {"task": "http.request", "kwargs": call})
    spans = collector.trace(trace_id, 6)
    refused, taken = (span for span in spans if span.kind == "CLIENT")
    assert tree(spans).count(("POST", "http.request")) == 2
    sent = [received.headers["traceparent"][:52] for received in site.requests]
    assert sent == [f"00-{trace_id}-{span.id}" for span in (refused, taken)]
    assert taken.attributes == {
        "http.request.method": "POST",
        "http.response.status_code": 200,
        "server.address": "127.0.0.1",
        "server.port": int(site.url.rpartition(":")[2]),
        "url.full": f"{site.url}/hook",
    }
    assert (refused.has_failed, refused.attributes["error.type"]) == (True, "503")
    assert not any(SECRET.encode() in export.body for export in collector.requests)


def test_no_span_holds_arguments_results_meta_or_a_urls_password(fleet, collector):
    url = f"postgresql://me:{SECRET}@db/shop?api_key={SECRET}"
    errors = []
    for job in (
        {"task": "identity", "args": [SECRET], "meta": {"a": SECRET}, "key": SECRET},
        {"task": "add", "args": [SECRET, 1]},
        {"task": "connects", "args": [url, SECRET]},
    ):
        attempt, _ = collector.trace(publish(fleet, job)[1], 2)
        errors.append(attempt.attributes.get("error.type"))
    assert errors == [None, "InvalidArguments", "ConnectionError"]
    assert "me:***@db" in attempt.events["exception"]["exception.message"]
    assert not any(SECRET.encode() in export.body for export in collector.requests)


def test_a_run_is_one_trace_whose_steps_link_to_their_parents(fleet, collector):
    summary, trace_id = request(fleet, "runs.submit", NINE_JOB_WORKFLOW)
    run, *rest = collector.trace(trace_id, 19)
    assert (run.name, run.parent, run.has_failed) == ("run nine-jobs", CALLER, False)
    assert run.attributes == {
        "broker_sched.run_id": summary["id"],
        "broker_sched.state": "succeeded",
    }
    steps = {span.attributes["broker_sched.step"]: span for span in attempts(rest)}
    for name, parents in NINE_JOBS.items():
        assert (steps[name].parent, steps[name].links) == (run.id, {steps[p].id for p in parents})
        assert run.start < steps[name].start < steps[name].end < run.end
    assert summary["trace_id"] == fleet.ended(f"{summary['id']}/I")["trace_id"] == trace_id


def test_a_join_links_to_each_item_and_a_resume_stays_in_the_trace(fleet, collector):
    steps = {
        "each": {"task": "invert", "for_each": [1, 0, 2], "args": ["resume"]},
        "join": {"task": "fail", "args": ["x", 1], "after": ["each"]},
    }
    summary, trace_id = request(fleet, "runs.submit", {"name": "fan", "steps": steps})
    failed, *_ = collector.trace(trace_id, 7)
    assert (failed.has_failed, failed.attributes["broker_sched.state"]) == (True, "failed")
    fleet.open_gate("resume")
    fleet.client.get_run(summary["id"]).resume()
    spans = collector.trace(trace_id, 14)
    (resumed,) = (span for span in spans if span.name == "run fan" and span is not failed)
    assert (resumed.parent, resumed.has_failed) == (failed.id, False)
    *items, first, second = attempts(spans)
    assert {span.attributes["broker_sched.step"] for span in items} == {"each"}
    assert first.links == second.links == {span.id for span in items if not span.has_failed}


def test_a_cancelled_run_ends_its_span(fleet, collector):
    flow = {"name": "later", "steps": {"a": {"task": "noop", "delay": 600}}}
    summary, trace_id = request(fleet, "runs.submit", flow)
    fleet.client.get_run(summary["id"]).cancel()
    (run,) = collector.trace(trace_id, 1)
    assert (run.attributes["broker_sched.state"], run.has_failed) == ("cancelled", False)


def test_each_tick_starts_a_trace(fleet, collector):
    flow = {"name": "flow", "steps": {"a": {"task": "noop"}}}
    schedules = {"job": {"task": "noop"}, "workflow": flow}
    for name, what in schedules.items():
        request(fleet, "schedules.put", {"name": name, "cron": "* * * * * *", name: what})

    def ticks(name):
        return [s for s in collector.spans if s.attributes.get("broker_sched.schedule") == name]

    until(lambda: all(len(ticks(name)) >= 2 for name in schedules))
    for name in schedules:
        fleet.client.request("schedules.remove", {"name": name})
    for name, root in (("job", "publish default"), ("workflow", "run flow")):
        for tick in ticks(name)[:2]:
            assert set(tree(collector.trace(tick.trace_id, 3))) == {
                (root, None),
                ("process default", root),
                ("noop" if name == "job" else "noop [a]", "process default"),
            }
    tick = ticks("job")[0]
    assert fleet.ended(tick.attributes["messaging.message.id"])["trace_id"] == tick.trace_id


def test_jaeger_shows_the_nine_jobs_as_one_trace(lab):
    jaeger = lab.enter_context(Jaeger())
    lab.variables = jaeger.variables | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
    lab.fleet()
    trace_id = ended_run(lab, lab.client.submit_run(NINE_JOB_WORKFLOW).id)["trace_id"]
    until(lambda: len(jaeger.spans(trace_id)) == 19)
    spans = {span["spanID"]: span for span in jaeger.spans(trace_id)}

    def parent(span):
        return next((spans[reference["spanID"]] for reference in span["references"]), None)

    named = {span["operationName"]: span for span in spans.values()}
    run = named["run nine-jobs"]
    assert (run["service"], parent(run)) == ("broker-sched-server", None)
    steps = {name: parent(named[f"sleep [{name}]"]) for name in NINE_JOBS}
    for name, step in steps.items():
        assert (step["service"], parent(step)) == ("broker-sched-worker", run)
        assert (step["operationName"], step["tags"]["broker_sched.step"]) == (
            "process default",
            name,
        )
        for earlier in map(steps.get, NINE_JOBS[name]):
            assert earlier["startTime"] + earlier["duration"] <= step["startTime"]


EMBEDDED = """
    import sys
    from sample import app, add

    with app.running():
        assert add.submit(1, 2).result(30) == 3
        run = app.submit_run({"name": "one", "steps": {"a": {"task": "noop"}}})
        run.result(30)
        print(run.status().trace_id, [name for name in sys.modules if "opentelemetry.sdk" in name])
"""


def test_with_no_variable_the_sdk_is_not_even_imported(lab):
    assert python(lab, EMBEDDED).stdout == "None []\n"


def test_a_process_sends_its_last_spans_as_it_ends(lab, collector):
    lab.variables = collector.variables | {
        "OTEL_BSP_SCHEDULE_DELAY": "600000",
        "OTEL_SERVICE_NAME": "script",
    }
    trace_id = python(lab, EMBEDDED).stdout.split()[0]
    assert {span.service for span in collector.trace(trace_id, 3)} == {"script"}


def test_a_trace_id_is_stored_and_passed_on_with_tracing_off(lab):
    app = lab.app()
    app.task(name="noop")(lambda: None)
    with app.running():
        status, trace_id = publish(lab, {"task": "noop", "delay": 0})
        assert status["trace_id"] == trace_id
        submitted, trace_id = request(lab, "jobs.submit", {"task": "noop"})
        assert lab.ended(submitted["id"])["trace_id"] == trace_id
        run, trace_id = request(lab, "runs.submit", {"name": "a", "steps": {"a": {"task": "noop"}}})
        assert lab.ended(f"{run['id']}/a")["trace_id"] == run["trace_id"] == trace_id


def test_a_wrong_variable_stops_a_server_but_no_submit(lab, collector):
    lab.variables = collector.variables | {"OTEL_TRACES_EXPORTER": " OLTP"}
    refused, submitted = lab.cli("server"), lab.cli("submit", "noop")
    assert (refused.returncode != 0, submitted.returncode) == (True, 0)
    for done in (refused, submitted):
        assert "no installed package supplies 'oltp'" in done.stderr
        assert "Traceback" not in done.stderr


def test_a_durable_function_is_one_trace_across_its_waits_and_children(fleet, collector):
    job = fleet.client.submit("lasts")
    trace_id = fleet.ended(job)["trace_id"]

    def names():
        return sorted(span.name for span in collector.spans if span.trace_id == trace_id)

    until(lambda: names().count("lasts") == 3 and {"noop", "query"} <= set(names()))
