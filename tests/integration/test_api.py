import socket
import uuid
from datetime import UTC, datetime, timedelta
from urllib.parse import quote, urlsplit

import httpx
import pytest
import schemathesis
from hypothesis import settings

from broker_sched.protocol.requests import OPERATIONS
from broker_sched.web.openapi import document
from broker_sched.web.routes import ROUTES
from tests.support.httpd import Httpd
from tests.support.lab import Lab, until
from tests.support.proxy import Proxy

TOKEN, READ_TOKEN = "full-s3cret", "read-s3cret"


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def site(broker_url, tmp_path_factory):
    with Lab(broker_url, tmp_path_factory.mktemp("api")) as lab:
        lab.process = lab.start("server", http_port=0, api_token=TOKEN, api_read_token=READ_TOKEN)
        lab.worker_process = lab.worker(http_allow_hosts="127.0.0.1")
        lab.root = lab.process.says("server is ready").http_url
        yield lab


@pytest.fixture
def api(site):
    with httpx.Client(base_url=f"{site.root}/api/v1", headers=bearer(TOKEN), timeout=60) as client:
        yield client


def submit(api, **job):
    answer = api.post("/jobs", json=job)
    assert answer.status_code == 202, answer.text
    return answer.json()["id"]


def ended(api, job_id):
    return api.get(f"/jobs/{quote(job_id, safe='')}", params={"wait": 50}).json()


def test_submit_and_wait(api):
    job = ended(api, submit(api, task="add", args=[2, 3], id="a/b ü?#"))
    assert (job["state"], job["result"], job["error"]) == ("succeeded", 5, None)
    assert [attempt["state"] for attempt in job["attempts"]] == ["succeeded"]
    first = submit(api, task="noop", key="once")
    assert submit(api, task="noop", key="once") == first


def test_flow_control(api):
    job = {"task": "noop", "key": "quiet", "debounce": 600}
    first = submit(api, **job, meta={"tenant": 1})
    assert submit(api, **job, meta={"tenant": 2}) == first
    for tenant, ids in [(1, []), (2, [first])]:
        found = api.get("/jobs", params={"meta[tenant]": tenant}).json()["jobs"]
        assert [job["id"] for job in found] == ids
    assert api.get("/jobs", params={"meta": "tenant=2"}).status_code == 422
    assert api.post("/jobs/cancel", json={"meta": {"tenant": "2"}}).json() == {"count": 1}

    name = next(x["name"] for x in api.get("/limits").json()["limits"] if x["rate"])
    assert api.post(f"/limits/{name}/set", json={"rate": "7 / m"}).json()["rate"] == "7 / m"
    assert api.post(f"/limits/{name}/set", json={"rate": "fast"}).status_code == 422
    assert not api.post(f"/limits/{name}/reset").json()["is_changed"]


def test_many_jobs_are_listed_in_pages(api):
    jobs = [{"task": "paged", "delay": 3600, "id": f"p{n}"} for n in range(5)]
    assert {j["state"] for j in api.post("/jobs/batch", json={"jobs": jobs}).json()["jobs"]} == {
        "scheduled"
    }
    # As typed into a shell: the plus of the offset is not escaped.
    query, seen, cursor = (
        "task=paged&limit=2&state=Scheduled&since=2020-01-01T00:00:00+01:00",
        [],
        "",
    )
    while cursor is not None:
        page = api.get(f"/jobs?{query}&cursor={cursor}").json()
        seen.append([job["id"] for job in page["jobs"]])
        cursor = page["cursor"]
    assert seen == [["p4", "p3"], ["p2", "p1"], ["p0"]]


def test_cancel_and_retry_by_id_and_by_filter(site, api):
    ids = [submit(api, task="mass", delay=3600) for _ in range(3)]
    assert api.post(f"/jobs/{ids[0]}/retry").status_code == 409
    assert api.post(f"/jobs/{ids[0]}/cancel").json() == {"outcome": "cancelled", "id": ids[0]}
    assert api.post("/jobs/cancel", json={"task": "mass", "dry_run": True}).json() == {"count": 2}
    assert api.post("/jobs/cancel", json={"task": "mass"}).json() == {"count": 2}
    assert api.post("/jobs/retry", json={"task": "mass"}).json() == {"count": 0}
    again = api.post("/jobs/retry", json={"task": "mass", "state": "cancelled"})
    assert (again.json(), api.get(f"/jobs/{ids[1]}").json()["state"]) == ({"count": 3}, "scheduled")
    failed = submit(api, task="fail.unless", args=["api"])
    assert ended(api, failed)["state"] == "failed"
    assert failed in [job["id"] for job in api.get("/dead").json()["jobs"]]
    site.open_gate("api")
    assert api.post(f"/jobs/{failed}/retry").json()["generation"] == 2
    assert ended(api, failed)["result"] == "mended"
    site.process.says(f"retried job {failed!r}, by HTTP from 127.0.0.1")


def test_a_job_that_is_cancelled_in_its_queue_and_retried_runs_once(site, api):
    api.post("/queues/default/pause")
    site.worker_process.says("paused queues: default")
    job_id = submit(api, task="sleep", args=["again"])
    assert api.post("/jobs/cancel", json={"state": "queued"}).json() == {"count": 1}
    assert api.post("/jobs/retry", json={"ids": [job_id]}).json() == {"count": 1}
    api.post("/queues/default/resume")
    assert (ended(api, job_id)["state"], site.started().count("again")) == ("succeeded", 1)


def test_runs_schedules_queues_and_workers(api):
    steps = {"a": {"task": "add", "args": [1, 2]}, "b": {"task": "identity"}}
    steps["b"]["args"] = [{"$result": "a"}]
    run_id = api.post("/runs", json={"name": "w", "steps": steps}).json()["id"]
    run = api.get(f"/runs/{run_id}?wait=50&results=True").json()
    assert (run["state"], run["steps"][1]["result"]) == ("succeeded", 3)
    api.post("/schedules", json={"name": "s", "cron": "@yearly", "job": {"task": "noop"}})
    assert api.patch("/schedules/s", json={"cron": "@monthly"}).status_code == 200
    assert "@monthly" in api.get("/schedules").text
    (tick,) = api.post("/schedules/s/trigger").json()["ids"]
    assert ended(api, tick)["schedule"] == "s"
    assert api.delete("/schedules/s").json() == {"count": 1}
    (worker,) = until(lambda: api.get("/workers").json()["workers"])
    assert (worker["state"], worker["slots"], "add" in worker["tasks"]) == ("live", 8, True)
    assert api.get("/queues").json()["queues"][0]["workers"] == 1


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "field"),
    [
        ("POST", "/jobs", {}, 422, "task"),
        ("POST", "/jobs", {"task": "a", "priorty": 1}, 422, "priorty"),
        ("POST", "/jobs", {"task": "a", "priority": 11}, 422, "priority"),
        ("POST", "/jobs", {"task": "a", "run_at": "2027-01-01T09:00"}, 422, "run_at"),
        ("POST", "/jobs", {"task": "a", "queue": "x" * 300}, 422, "queue"),
        ("POST", "/jobs/batch", {"jobs": [{"task": "a"}, {"task": 1}]}, 422, "jobs[1].task"),
        ("POST", "/schedules", {"name": "s", "cron": "x", "job": {"task": "a"}}, 422, "cron"),
        (
            "POST",
            "/schedules",
            {"name": "s", "cron": "@daily", "timezone": "x", "job": {"task": "a"}},
            422,
            "timezone",
        ),
        ("POST", "/jobs/cancel", {}, 422, None),
        ("POST", "/jobs/cancel?dry_run=true", {"all": True}, 422, None),
        ("POST", "/jobs/retry", {"state": "succeeded"}, 422, "state"),
        ("POST", "/jobs/a/move", [], 422, None),
        ("GET", "/jobs?limit=many", None, 422, "limit"),
        ("GET", "/jobs?stat=failed", None, 422, "stat"),
        ("GET", "/jobs/nobody", None, 404, None),
        ("GET", "/nothing", None, 404, None),
        ("DELETE", "/jobs", None, 405, None),
    ],
)
def test_errors_are_json_and_name_the_field(api, method, path, body, status, field):
    answer = api.request(method, path, json=body)
    assert (answer.status_code, answer.json()["error"]["field"]) == (status, field), answer.text


def test_a_timed_call_in_the_past_runs_now(site, api):
    with Httpd() as target:
        call = {"endpoint": f"{target.url}/task", "scheduled_at": "2020-10-29T15:30:00Z"}
        extras = {"method": "post", "bearer_token": "hush", "payload": {"key": "value"}}
        answer = api.post(f"{site.root}/schedule", json=call | extras)
        task_id = str(uuid.UUID(answer.json()["task_id"]))
        assert (answer.status_code, answer.json()) == (200, call | {"task_id": task_id})
        assert "hush" not in str(ended(api, task_id))
    (request,) = target.requests
    assert (request.method, request.headers["Authorization"]) == ("POST", "Bearer hush")
    assert request.body == b'{"key":"value"}'
    status = api.get(f"{site.root}/status", params={"task_id": task_id}).json()
    assert status.keys() - call.keys() == {"task_id", "picked_at", "started_at", "completed_at"}
    assert {name: status[name] for name in call} == call


def test_timed_calls_that_wait_or_fail(site, api):
    def schedule(endpoint, when):
        call = {"endpoint": endpoint, "scheduled_at": when.isoformat()}
        return api.post(f"{site.root}/schedule", json=call).json()

    def status(call):
        return api.get(f"{site.root}/status", params={"task_id": call["task_id"]}).json()

    now = datetime.now(UTC).replace(microsecond=0)
    with Httpd(lambda request: (404, {}, b"")) as target:
        later, refused = schedule(target.url, now + timedelta(days=9)), schedule(target.url, now)
        ended(api, refused["task_id"])
    assert status(later) == later
    assert ("failed_at" in status(refused), "completed_at" in status(refused)) == (True, False)
    assert schedule("ftp://127.0.0.1", now)["error"]["field"] == "endpoint"
    assert status({"task_id": "nobody"})["error"]["code"] == "not_found"


def test_tokens_guard_all_but_the_probes(site):
    def status(method, path, token=None):
        headers = bearer(token) if token else {}
        return httpx.request(method, site.root + path, headers=headers, json={}).status_code

    assert [status("GET", path) for path in ("/healthz", "/readyz")] == [200, 200]
    for path in ("/api/v1/jobs", "/metrics", "/openapi.json", "/status?task_id=x"):
        assert (status("GET", path), status("GET", path, TOKEN[:-1])) == (401, 401)
    assert httpx.get(f"{site.root}/jobs?a=b").headers["location"] == "./login?next=%2Fjobs%3Fa%3Db"
    assert status("GET", "/api/v1/jobs", READ_TOKEN) == 200
    for route in ROUTES:
        if not OPERATIONS[route.op].reads_only:
            assert status(route.method, f"/api/v1{route.path}", READ_TOKEN) == 403, route
    assert "s3cret" not in site.process.output


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://elsewhere.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://sched.test", "Host": "sched.test"}, 200),
        ({"Origin": "https://behind-a-proxy.test", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_only_its_own_pages_may_act(api, headers, status):
    assert api.post("/queues/default/resume", headers=headers).status_code == status


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 99999999999\r\n\r\n{",
        b"Transfer-Encoding: chunked\r\n\r\nfffffff\r\n" + b" " * 1_100_000,
    ],
    ids=["announced", "chunked"],
)
def test_an_oversized_body_is_refused_before_its_end(site, rest):
    with socket.create_connection(("127.0.0.1", urlsplit(site.root).port), 30) as connection:
        head = f"POST /api/v1/jobs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
        connection.sendall(head.encode() + rest)
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_with_no_token_and_then_no_broker(lab):
    proxy = lab.enter_context(Proxy(lab.url))
    root = lab.server(http_port=0, url=proxy.url, submit_timeout=1).http_url

    def post(**headers):
        return httpx.post(f"{root}/api/v1/jobs", json={"task": "a"}, headers=headers, timeout=30)

    assert post(Host="rebound.test", Origin="http://rebound.test").status_code == 403
    assert httpx.get(f"{root}/api/v1/jobs", headers={"Host": "rebound.test"}).status_code == 403
    assert post(Origin="http://elsewhere.test").status_code == 403
    assert until(lambda: post().status_code == 202)
    proxy.freeze()
    answer = post()
    assert (answer.status_code, "outcome is unknown" in answer.text) == (503, True), answer.text


@pytest.fixture(scope="module")
def fuzzed(broker_url, tmp_path_factory):
    """With no worker, so that no made-up URL is called."""
    with Lab(broker_url, tmp_path_factory.mktemp("fuzzed")) as lab:
        yield lab.server(http_port=0).http_url


schema = schemathesis.openapi.from_dict(document())
schema.config.phases.coverage.enabled = False


@schema.parametrize()
@settings(max_examples=8)
def test_no_request_is_a_server_error(fuzzed, case):
    for part in (case.query, case.body):
        if isinstance(part, dict) and isinstance(part.get("wait", 0), int | float):
            part.update({"wait": 0} if "wait" in part else {})
    checks = schemathesis.checks
    case.call_and_validate(
        base_url=fuzzed,
        checks=[
            checks.not_a_server_error,
            checks.status_code_conformance,
            checks.response_schema_conformance,
        ],
    )
