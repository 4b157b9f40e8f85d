import asyncio
import http.server
import json
import logging
import os
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from broker_sched_triage import Triage, cache, chat, cli
from click.testing import CliRunner

from broker_sched import App, Client, ConfigError, Job

KEY = "gsk_hunter2"


def advice(verdict="NORMAL", priority=5, **more):
    plain = {"reason": "it looks so", "estimated_wait": 3, "warnings": []}
    return {"verdict": verdict, "priority": priority} | plain | more


def completion(content):
    """A chat completion with the fields that Groq's own client requires."""
    text = content if content is None or isinstance(content, str) else json.dumps(content)
    message = {"role": "assistant", "content": text}
    return 200, {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1_800_000_000,
        "model": "openai/gpt-oss-20b",
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 211, "completion_tokens": 42, "total_tokens": 253},
    }


def refusal(status, code):
    return status, {"error": {"message": f"not with {KEY}", "type": "tokens", "code": code}}


class Api(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request["messages"][-1]["content"]
        self.server.last = self.path, self.headers["Authorization"], request
        self.server.prompts.append(prompt)
        self.server.is_open.wait()
        if (answer := self.server.answer(prompt)) is not None:
            self.send_response(answer[0])
            if answer[0] == 429:
                self.send_header("retry-after", "120")
            self.end_headers()
            self.wfile.write(json.dumps(answer[1]).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("BROKER_SCHED_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def api(_no_outside_settings, monkeypatch):
    """No test is left with the default URL."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Api) as api:
        api.prompts, api.is_open = [], threading.Event()
        api.answer = lambda prompt: completion(advice())
        api.handle_error = lambda *_: None
        api.is_open.set()
        api.url = f"http://127.0.0.1:{api.server_port}/openai/v1"
        monkeypatch.setenv("BROKER_SCHED_TRIAGE_URL", api.url)
        monkeypatch.setenv("BROKER_SCHED_TRIAGE_TIMEOUT", "60")
        threading.Thread(target=api.serve_forever, args=(0.005,), daemon=True).start()
        yield api
        api.is_open.set()
        api.shutdown()


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0)
    for module in (cache, chat):
        monkeypatch.setattr(module, "monotonic", lambda: clock.now)
    return clock


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def in_seconds(seconds):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()


def stored(job):
    return job.status().job["meta"]["triage"]


def offer(triage, job=None, *, depth=0, slots=8, done=60, paused=False, batch=None):
    """Calls the hook alone, with the figures that a server would give."""
    queue = {"name": "default", "depth": depth, "busy": 0, "slots": slots, "paused": paused}
    answers = {
        "queues.list": {"queues": [queue]},
        "server.stats": {"succeeded": done, "failed": 0, "average_run_time": None},
    }
    submission = types.SimpleNamespace(
        job=job or Job("a"),
        namespace="sched",
        has_own_priority=False,
        max_job_size=2**20,
        batch={} if batch is None else batch,
        request=lambda op, params, timeout: answers[op],
    )
    triage.before_submit(submission)
    return submission.job.meta["triage"]


def test_it_changes_the_order_in_which_jobs_run(sched_settings, api, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "broker_sched.triage")
    answers = {
        "report": advice("DEFER", 6, warnings=["a\x1b[2Jb"]),
        "mail": advice("NORMAL", 5),
        "page": advice("URGENT", 2),
    }
    api.answer = lambda prompt: completion(answers[prompt.split('"')[1]])
    app = App(**sched_settings, plugins=[Triage(api_key=KEY)])
    ran, is_holding, let_go = [], threading.Event(), threading.Event()
    app.task(name="hold")(lambda: is_holding.set() or let_go.wait())
    report, mail, page = (app.task(name=name)(lambda label: ran.append(label)) for name in answers)
    with app.running(concurrency=1), Client(**sched_settings) as plain:
        # A job that holds the one slot, so that the others have to queue.
        plain.submit("hold")
        assert is_holding.wait(30)
        until(lambda: plain.request("queues.list")["queues"][0]["slots"])
        try:
            jobs = [
                report.submit("deferred"),
                plain.submit("page", args=["bypassed"]),
                mail.submit("normal"),
                report.options(priority=8).submit("the caller's"),
                page.submit("urgent"),
            ]
        finally:
            let_go.set()
        for job in jobs:
            job.result(30)
        for name in ("url", "namespace"):
            monkeypatch.setenv(f"BROKER_SCHED_{name.upper()}", sched_settings[name])
        listed = json.loads(CliRunner().invoke(cli.main, ["--json"]).stdout)
        table = CliRunner().invoke(cli.main, ["--task", "report"]).stdout
        assert CliRunner().invoke(cli.main, ["--queue", "other"]).stdout == "No decisions.\n"
        assert stored(jobs[0]) == {
            "source": "model",
            "verdict": "DEFER",
            "priority": 3,
            "reason": "it looks so",
            "estimated_wait": 3,
            "warnings": ["a\x1b[2Jb"],
            "deferred": True,
        }

    assert ran == ["urgent", "the caller's", "normal", "bypassed", "deferred"]
    assert [(each["id"], each["source"], each["priority"]) for each in listed] == [
        (jobs[4].id, "model", 10),
        (jobs[3].id, "caller", 8),
        (jobs[2].id, "model", 5),
        (jobs[0].id, "model", 3),
    ]
    assert table.splitlines()[3].split()[1:] == [
        "report",
        "succeeded",
        "model",
        "DEFER",
        "3",
        "3.0",
    ]
    assert table.endswith("  it looks so\n  warning: a\\x1b[2Jb\n")
    assert len(api.prompts) == 3
    assert " of 1\n" in api.prompts[0]
    assert "used 211 prompt and 42 completion tokens on task 'page'" in caplog.text


def test_the_request_follows_the_chat_api_and_keeps_the_payload_back(api, monkeypatch):
    monkeypatch.setenv("BROKER_SCHED_TRIAGE_API_KEY", f" {KEY}\r\n")
    job = Job("mail", ["ann"], description="ann", meta={"a": "ann"}, expires_at=in_seconds(5000))
    offer(Triage(), job, depth=17)
    path, authorization, request = api.last
    assert (path, authorization) == ("/openai/v1/chat/completions", f"Bearer {KEY}")
    system, user = request.pop("messages")
    del request["response_format"]
    assert request == {
        "model": "openai/gpt-oss-20b",
        "max_completion_tokens": 1000,
        "reasoning_effort": "low",
    }
    assert "JSON" in system["content"], "JSON mode demands the word"
    lines = user["content"].splitlines()
    assert 4900 < int(lines.pop(2).removeprefix("deadline: in ").removesuffix(" s")) <= 5000
    assert lines == [
        'task: "mail"',
        "default priority: 4",
        "queue depth: 17",
        "busy slots: 0 of 8",
        "completed per minute: 60",
    ]
    offer(Triage(model="other", url=f"{api.url}/chat/completions/"))
    assert (api.last[0], "reasoning_effort" in api.last[2]) == (path, False)


def test_it_asks_for_a_schema_until_the_api_refuses_one(api):
    triage = Triage(api_key=KEY)
    api.answer = lambda prompt: refusal(400, "json_validate_failed")
    offer(triage, Job("a"))
    message = "This model does not support response format `json_schema`"
    api.answer = lambda prompt: (400, {"error": {"message": message}})
    assert offer(triage, Job("b"))["source"] == "rules"
    schema = api.last[2]["response_format"]["json_schema"]["schema"]
    # Strict mode demands that every field is required.
    assert schema["required"] == list(schema["properties"]) == list(advice())
    api.answer = lambda prompt: completion(advice())
    assert offer(triage, Job("c"))["source"] == "model"
    assert api.last[2]["response_format"] == {"type": "json_object"}


def test_an_allowed_payload_is_masked_cut_and_judged_on_its_own(api):
    triage = Triage(api_key=KEY, payload_tasks=f"mail, {'🐇' * 255}")
    for to in ("ann", "bob", "bob"):
        offer(triage, Job("mail", [to], {"password": "hunter2"}))
    offer(triage, Job("other", ["ann"]))
    offer(triage, Job("🐇" * 255, ["\n🐇" * 10_000]))
    ann, bob, other, large = api.prompts
    assert ann.endswith('payload: [["ann"],{"password":"***"}]')
    assert ("bob" in bob, "payload" in other) == (True, False)
    assert len(large.splitlines()) == 7
    # The README's count of tokens rests on these.
    assert len(large.encode()) <= 335
    assert len(chat.INSTRUCTIONS) <= 450


def test_an_answer_is_kept_for_30_seconds_for_a_task_and_a_state_of_its_queue(api, clock):
    triage = Triage(api_key=KEY)

    def source(at, *job, **load):
        clock.now = at
        return offer(triage, *job, **load)["source"]

    assert [source(0, depth=20), source(5, depth=90), source(10, depth=200)] == [
        "model",
        "cache",
        "model",
    ]
    assert source(15, Job("b"), depth=20) == "model"
    assert source(15, Job("a", expires_at=in_seconds(50)), depth=20) == "model"
    assert [source(29, depth=20), source(31, depth=20)] == ["cache", "model"]
    assert len(api.prompts) == 5


@pytest.mark.parametrize(
    ("answer", "why", "rests"),
    [
        (refusal(429, "rate_limit_exceeded"), "answered 429 rate_limit_exceeded", 120),
        (refusal(401, "invalid_api_key"), "answered 401 invalid_api_key", 30),
        ((503, "<html>"), "answered 503", 30),
        (None, "failed with RemoteProtocolError", 30),
        (refusal(400, "model_decommissioned"), "answered 400 model_decommissioned", 30),
        (refusal(400, "json_validate_failed"), "answered 400 json_validate_failed", 0),
        ((200, {"choices": []}), "invalid", 0),
        (completion(None), "invalid", 0),
        (completion("Sure! It is urgent."), "invalid", 0),
        (completion("x" * 300_000), "too long", 0),
        (completion([advice()]), "invalid", 0),
        (completion(advice("SOON")), "invalid", 0),
        (completion(advice(priority=11)), "invalid", 0),
        (completion(advice(priority=True)), "invalid", 0),
        (completion(advice(estimated_wait=-1)), "invalid", 0),
        (completion(advice(estimated_wait=float("nan"))), "invalid", 0),
        (completion(advice(reason="\ud800")), "invalid", 0),
        (completion(advice(warnings="none")), "invalid", 0),
    ],
)
def test_the_rules_decide_when_the_model_fails(api, clock, caplog, answer, why, rests):
    api.answer = lambda prompt: answer
    triage = Triage(api_key=KEY)
    decision = offer(triage, Job("a", expires_at=in_seconds(50)))
    assert (decision["source"], decision["priority"]) == ("rules", 10)
    assert why in decision["reason"]
    assert why in caplog.text
    assert KEY not in caplog.text + str(decision)
    api.answer = lambda prompt: completion(advice())
    if rests:
        clock.now = rests - 1
        assert (why in offer(triage, Job("b"))["reason"], len(api.prompts)) == (True, 1)
    clock.now = rests
    assert offer(triage, Job("b"))["source"] == "model"


def test_a_model_that_hangs_is_waited_for_once(api):
    api.is_open.clear()
    triage = Triage(api_key=KEY, timeout=0.1)
    for task in "abc":
        assert "did not answer within 0.1 s" in offer(triage, Job(task))["reason"]
    assert len(api.prompts) <= 1


def test_a_fault_in_triage_itself_fails_no_submit(monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "absent.pem")
    assert "triage met FileNotFoundError" in offer(Triage(api_key=KEY))["reason"]


@pytest.mark.parametrize(
    ("answer", "deadline", "expected"),
    [
        (advice("DEFER", 4), 30, ("rules", 10)),
        (advice("NORMAL", 3), 30, ("rules", 10)),
        (advice("NORMAL", 4), 30, ("model", 4)),
        (advice("DEFER", 4), 5000, ("model", 3)),
    ],
)
def test_the_model_cannot_lower_a_job_whose_deadline_is_near(api, answer, deadline, expected):
    api.answer = lambda prompt: completion(answer)
    decision = offer(Triage(api_key=KEY), Job("a", expires_at=in_seconds(deadline)))
    assert (decision["source"], decision["priority"]) == expected


def test_a_wordy_answer_is_cut(api):
    wordy = advice(" defer ", 9, reason="r" * 999, warnings=["w" * 999] * 99, mood="fine")
    api.answer = lambda prompt: completion(wordy)
    decision = offer(Triage(api_key=KEY), Job("a", priority=1))
    assert (decision["verdict"], decision["priority"]) == ("DEFER", 1)
    assert (decision["reason"], decision["warnings"]) == ("r" * 200, ["w" * 200] * 5)


EXPIRING = "it may expire before it starts"


@pytest.mark.parametrize(
    ("fields", "load", "expected"),
    [
        ({}, {}, ("NORMAL", 4, 0, [])),
        ({"priority": 7}, {"depth": 700}, ("NORMAL", 7, 700, [])),
        ({}, {"depth": 700}, ("DEFER", 3, 700, [])),
        ({}, {"depth": 700, "done": 0}, ("NORMAL", 4, None, [])),
        ({"expires_at": 50}, {}, ("URGENT", 10, 0, [])),
        ({"expires_at": 500}, {"depth": 700}, ("URGENT", 10, 700, [EXPIRING])),
        ({"expires_at": 5000}, {"depth": 700}, ("NORMAL", 4, 700, [])),
        ({"expires_at": -5}, {}, ("NORMAL", 4, 0, [EXPIRING])),
        ({"delay": 3600}, {"depth": 700}, ("NORMAL", 4, None, [])),
        ({"run_at": 3600, "expires_at": 3630}, {}, ("URGENT", 10, None, [])),
        ({}, {"slots": 0}, ("NORMAL", 4, None, ["no worker serves the queue"])),
        ({}, {"paused": True}, ("NORMAL", 4, None, ["the queue is paused"])),
    ],
)
def test_the_rules(api, fields, load, expected):
    times = {name: in_seconds(value) for name, value in fields.items() if name.endswith("_at")}
    decision = offer(Triage(), Job("a", **fields | times), **load)
    names = ("verdict", "priority", "estimated_wait", "warnings")
    assert tuple(decision[name] for name in names) == expected
    assert (decision["source"], api.prompts) == ("rules", [])


def test_ten_thousand_jobs_of_one_submit_make_one_call(api, clock):
    triage, batch = Triage(api_key=KEY), {}
    sources = []
    for number in range(10_000):
        clock.now = number
        job = Job("a" if number % 2 == 0 else f"b{number}")
        sources.append(offer(triage, job, batch=batch)["source"])
    assert sources == ["model", "rules"] + ["cache", "rules"] * 4999
    assert len(api.prompts) == 1


def test_every_way_to_submit(sched_settings, api):
    # The first stands for an installed one, which gives way to the app's own.
    app = App(**sched_settings, max_job_size=2000, plugins=[Triage(), Triage(api_key=KEY)])
    a, _, _, d = (app.task(name=name, priority="high")(lambda text="": None) for name in "abcd")

    async def submit_together():
        # The loop goes on, with its one thread free, while the submits wait for the model.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        api.is_open.clear()
        submits = asyncio.gather(*(d.submit_async() for _ in range(50)))
        await asyncio.sleep(0)
        await asyncio.to_thread(until, lambda: api.prompts[2:])
        assert not submits.done()
        api.is_open.set()
        return [app.job(job.id) for job in await submits]

    with app.running(), Client(**sched_settings) as plain:
        many = app.submit_many([{"task": name} for name in "aab"])
        assert [stored(job)["source"] for job in many] == ["model", "cache", "rules"]
        assert "this submit has had its one call" in stored(many[2])["reason"]

        requested = plain.job(plain.request("jobs.submit", {"task": "c", "meta": {"n": 1}})["id"])
        assert (stored(requested)["source"], requested.status().priority) == ("model", 5)
        assert requested.status().job["meta"]["n"] == 1

        sources = sorted(stored(job)["source"] for job in asyncio.run(submit_together()))
        assert (sources, len(api.prompts)) == (["cache"] * 49 + ["model"], 3)
        assert "default priority: 7" in api.prompts[2]

        assert "meta" not in a.submit("x" * 1880).status().job


def test_a_submit_needs_no_server(sched_settings):
    app = App(**sched_settings, plugins=[Triage(timeout=0.2)])
    job = app.task(name="a")(lambda: None).submit()
    with app.running():
        assert (stored(job)["source"], stored(job)["estimated_wait"]) == ("rules", None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": "api.example"}, "TRIAGE_URL: .*URL"),
        ({"api_key": f"Bearer {KEY}"}, "TRIAGE_API_KEY: "),
        ({"key": KEY}, "unknown setting 'key'"),
    ],
)
def test_a_bad_setting_is_named_and_not_quoted(settings, message):
    with pytest.raises(ConfigError, match=message) as raised:
        Triage(**settings)
    assert KEY not in str(raised.value)
