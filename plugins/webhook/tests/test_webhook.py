import base64
import http.server
import logging
import os
import queue
import subprocess
import sys
import threading
from pathlib import Path

import broker_sched_webhook
import pytest
import standardwebhooks
from broker_sched_webhook import Webhook

from broker_sched import App, Client, ConfigError, JobFailed, Retry, RunFailed
from broker_sched.hooks import hookimpl

SECRET = "whsec_" + base64.b64encode(b"k" * 32).decode()
OLD_SECRET = base64.b64encode(b"o" * 32).decode()


class Receiver(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.put((body, dict(self.headers)))
        self.server.is_open.wait()
        status = self.server.statuses.pop(0) if self.server.statuses else 204
        if status is not None:
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.send_header("Location", self.path)
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("BROKER_SCHED_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def site():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as site:
        site.url = f"http://127.0.0.1:{site.server_port}/hunter2"
        site.posts, site.statuses, site.is_open = queue.Queue(), [], threading.Event()
        site.is_open.set()
        threading.Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
        yield site
        site.is_open.set()
        site.shutdown()


def verified(site):
    return standardwebhooks.Webhook(SECRET).verify(*site.posts.get(timeout=30))


def make_app(sched_settings, site, *others, secret=SECRET, **settings):
    webhook = Webhook(url=site.url, secret=secret, **settings)
    app = App(**sched_settings, plugins=[webhook, *others])

    @app.task(name="charge", retry=Retry(max_retries=0))
    def charge(password=None):
        if password:
            raise ValueError(f"refused by https://shop:{password}@bank.example")

    return app, charge


def fail(charge):
    job = charge.options(meta={"note": "hunter2"}).submit("hunter2")
    with pytest.raises(JobFailed):
        job.result(30)
    return job.id


def test_a_stock_verifier_accepts_alerts_on_dead_letters_and_failed_runs(
    sched_settings, site, caplog
):
    caplog.set_level(logging.DEBUG, "httpx")
    caplog.set_level(logging.DEBUG, "httpcore")
    app, charge = make_app(sched_settings, site, secret=f" {OLD_SECRET.rstrip('=')}, {SECRET}\n")
    with app.running():
        app.submit_run({"name": "good", "steps": {"a": {"task": "charge"}}}).result(30)
        job_id = fail(charge)
        post = site.posts.get(timeout=30)
        steps = {"pay": {"task": "charge", "args": [{"$param": "pin"}]}}
        run = app.submit_run({"name": "bad", "steps": steps}, {"pin": "hunter2"})
        with pytest.raises(RunFailed):
            run.result(30)
        later = {alert["type"]: alert["data"] for alert in (verified(site), verified(site))}

    alert = standardwebhooks.Webhook(SECRET).verify(*post)
    assert standardwebhooks.Webhook(OLD_SECRET).verify(*post) == alert
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        standardwebhooks.Webhook(b"another key").verify(*post)
    error = {"type": "ValueError", "message": "refused by https://shop:***@bank.example"}
    assert alert["type"] == "job.failed"
    assert alert["data"] == {
        "id": job_id,
        "task": "charge",
        "queue": "default",
        "generation": 1,
        "attempt": 1,
        "reason": "exception",
        "trace_id": None,
        "error": error,
    }
    (step,) = later["run.failed"]["failed_steps"]
    assert (later["run.failed"]["id"], step["name"], step["error"]) == (run.id, "pay", error)
    assert step["job_id"] == later["job.failed"]["id"]
    assert site.posts.empty()
    assert "hunter2" not in str(later)
    assert "/hunter2" not in caplog.text


def test_which_answers_are_retried(sched_settings, site, caplog):
    site.statuses = [None, 429, 200, *[503] * 3, 400, 302]
    app, charge = make_app(sched_settings, site, max_retries=2)
    with app.running():
        ids = [fail(charge) for _ in range(5)]
        posts = [site.posts.get(timeout=30) for _ in range(9)]
    jobs = [standardwebhooks.Webhook(SECRET).verify(*post)["data"]["id"] for post in posts]
    assert jobs == [ids[0]] * 3 + [ids[1]] * 3 + ids[2:]
    assert len({headers["webhook-id"] for _, headers in posts}) == 5
    assert f"gave up the alert on job {ids[1]!r}: the receiver answered 503" in caplog.text
    assert caplog.text.count("gave up") == 3
    assert "/hunter2" not in caplog.text


def test_a_receiver_that_hangs_holds_up_no_job_and_fills_only_the_backlog(
    sched_settings, site, caplog
):
    site.is_open.clear()

    class Opener:
        """At the stop, when every alert has been offered."""

        @hookimpl(tryfirst=True)
        def on_worker_stop(self):
            site.is_open.set()

    app, charge = make_app(sched_settings, site, Opener(), backlog=2, timeout=600)
    with app.running():
        ids = [fail(charge) for _ in range(5)]
        assert charge.submit().result(30) is None
    assert [verified(site)["data"]["id"] for _ in range(2)] == ids[:2]
    assert site.posts.empty()
    assert caplog.text.count("the backlog is full") == 1


SERVED = """
from broker_sched import App
from broker_sched_webhook.installed import plugin

app = App(plugins=[plugin])
"""


def test_a_server_posts_its_last_alerts_before_it_exits(sched_settings, site):
    settings = sched_settings | {"webhook_url": site.url, "webhook_secret": SECRET}
    lines = [f"BROKER_SCHED_{name.upper()} = {value}\r\n" for name, value in settings.items()]
    Path(".env").write_text("".join(lines), encoding="utf-8-sig")
    Path("served.py").write_text(SERVED)
    env = os.environ | {"PYTHONPATH": str(Path(broker_sched_webhook.__file__).parents[1])}
    command = [sys.executable, "-m", "broker_sched", "server", "served:app"]
    site.statuses = [None]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("server is ready" in line for line in server.stderr)
            with Client() as client:
                client.submit("a", queue="nowhere")
            first = verified(site)
        finally:
            server.terminate()
            output = server.stderr.read()
    assert (first["data"]["reason"], verified(site)) == ("unroutable", first)
    assert "is retried in 1 s: RemoteProtocolError" in output
    assert "hunter2" not in output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": "http://127.0.0.1/hunter2"}, "WEBHOOK_SECRET is not set"),
        ({"url": "hunter2", "secret": SECRET}, "WEBHOOK_URL: .*URL"),
        ({"secret": "hunter2"}, "WEBHOOK_SECRET: expected 24 bytes"),
        ({"secret": "hunter2!" * 9}, "WEBHOOK_SECRET: expected 24 bytes"),
        ({"backlog": 0}, "WEBHOOK_BACKLOG: "),
        ({"secrets": "hunter2"}, "unknown setting 'secrets'"),
    ],
)
def test_a_bad_setting_is_named_and_not_quoted(settings, message):
    with pytest.raises(ConfigError, match=message) as raised:
        Webhook(**settings)
    assert "hunter2" not in str(raised.value)


def test_without_a_url_it_says_so_and_posts_nothing(sched_settings, caplog):
    caplog.set_level(logging.INFO, "broker_sched.webhook")
    app = App(**sched_settings, plugins=[Webhook()])
    with app.running(), pytest.raises(JobFailed):
        app.submit({"task": "a", "queue": "nowhere"}).result(30)
    (said,) = [r.message for r in caplog.records if r.name.endswith(("webhook", "plugins"))]
    assert "BROKER_SCHED_WEBHOOK_URL is not set" in said
