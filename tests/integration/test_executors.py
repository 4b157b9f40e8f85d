import asyncio
import json
import threading

import pytest

from broker_sched import ConfigError, Retry, current_job
from broker_sched.hooks import hookimpl
from tests.support.lab import is_gone, until


def test_threads_and_coroutines_run_side_by_side(lab):
    app, barrier = lab.app(), threading.Barrier(5, timeout=30)

    @app.task
    def meet() -> str:
        barrier.wait()
        return current_job().id

    @app.task
    async def meet_async() -> str:
        await asyncio.to_thread(barrier.wait)
        return current_job().id

    with app.running(concurrency=5):
        jobs = meet.submit_many([()] * 3) + meet_async.submit_many([()] * 2)
        assert [job.result(30) for job in jobs] == [job.id for job in jobs]


def test_a_timeout_kills_a_def_and_what_it_started(lab):
    lab.fleet()
    status = lab.ended(lab.client.submit("stuck"))
    assert (status["reason"], status["error"]["type"]) == ("timeout", "Timeout")
    (entry,) = lab.ledger()
    until(lambda: is_gone(entry["pid"]) and is_gone(entry["label"]))
    assert lab.client.submit("add", args=[1, 2], timeout=30).result(30) == 3


def test_a_timeout_cancels_a_coroutine_and_is_retried(lab):
    lab.fleet()
    status = lab.ended(lab.client.submit("gated.async", args=["a"], timeout=0.1, max_retries=1))
    assert [a["reason"] for a in status["attempts"]] == ["timeout", "timeout"]
    assert len(lab.ledger("cancelled")) == 2


def test_children_are_reused_and_run_the_hooks(lab):
    worker = lab.fleet()
    here = lab.client.submit("pool").result(30)
    there = [lab.client.submit("pool", timeout=30).result(30) for _ in range(2)]
    assert here[0] == here[1] != there[0][0] == there[0][1] == there[1][0]
    assert worker.stop() == 0
    for hook in ("hook-start", "hook-stop"):
        assert {entry["pid"] for entry in lab.ledger(hook)} == {here[0], there[0][0]}


def test_a_child_reports_progress(lab):
    lab.fleet()
    job = lab.client.submit("in.child", args=["open"])
    assert until(lambda: job.status().progress).message == "half"
    lab.open_gate("open")
    assert job.result(30) == job.id


def test_a_child_that_is_killed_once(lab):
    lab.fleet()
    job = lab.client.submit("killed.once")
    assert job.result(30) == "survived"
    assert "signal 9" in job.status().attempts[0].error.message


ODD = {
    "object": ("invalid_result", "cannot be written as JSON"),
    "cycle": ("invalid_result", "cannot be written as JSON"),
    "text": ("invalid_result", "cannot be written as JSON"),
    "number": ("invalid_result", "cannot be written as JSON"),
    "retry": ("exception", "RetryLater"),
    "huge": ("invalid_result", "over the limit of 1,048,576"),
    "unprintable": ("exception", "Unprintable could not be printed"),
    "exit": ("exception", "SystemExit 3"),
    "interrupt": ("exception", "KeyboardInterrupt"),
    "cancelled": ("exception", "CancelledError"),
    "surrogate": ("exception", "\\ud800"),
}


@pytest.mark.parametrize(("task", "timeout"), [("odd", None), ("odd.async", None), ("odd", 30)])
def test_odd_outcomes_fail_readably_and_the_next_job_runs(lab, task, timeout):
    lab.fleet("--concurrency", 1)
    for kind, (reason, cause) in ODD.items():
        status = lab.ended(lab.client.submit(task, args=[kind], timeout=timeout))
        assert (kind, status["state"], status["reason"]) == (kind, "failed", reason)
        assert cause in f"{status['error']['type']} {status['error']['message']}"
    assert lab.client.submit("add", args=[1, 2]).result(30) == 3
    assert len(lab.ledger("hook-start")) == (2 if timeout else 1)


@pytest.mark.parametrize("timeout", [None, 30])
def test_logs_carry_the_job_id_and_keep_text_on_its_line(lab, timeout):
    worker = lab.fleet(log_format="JSON")
    job = lab.client.submit("logs", args=["amqp://u:hunter2@host"], timeout=timeout)
    job.result(30)
    (line,) = [e for e in map(json.loads, worker.output.splitlines()) if e["logger"] == "sample"]
    assert (line["job_id"], line["message"]) == (job.id, "said amqp://u:***@host")
    worker.stop()
    worker = lab.worker()
    lab.client.submit("logs", args=["a\nb\x1b[2J"], id="j1", timeout=timeout).result(30)
    assert "sample [logs j1 #1] said a\\nb\\x1b[2J\n" in worker.output


def test_an_executor_from_a_plugin(lab):
    calls = []

    class Upper:
        async def start(self, worker):
            calls.append(worker.concurrency)

        async def run(self, execution):
            (text,), _ = execution.arguments()
            await asyncio.sleep(600 if text == "slow" else 0)
            return text.upper() + execution.options["end"]

        async def stop(self):
            calls.append("stop")

    class Plugin:
        @hookimpl
        def executors(self):
            return {"upper": Upper}

    app = lab.app(plugins=[Plugin()])
    shout = app.declare("shout", executor="upper", executor_options={"end": "!"}, retry=Retry(0))
    with app.running(concurrency=3):
        assert shout.submit("hi").result(30) == "HI!"
        assert lab.ended(shout.options(timeout=0.05).submit("slow"))["reason"] == "timeout"
    assert calls == [3, "stop"]
    with pytest.raises(ConfigError, match="no function"):
        shout("hi")


class Misspelt:
    @hookimpl
    def executor(self): ...


@pytest.mark.parametrize(
    ("plugins", "spoil", "cause"),
    [
        ([], lambda app: app.task(name="a", executor="proces")(len), "did you mean 'process'"),
        ([], lambda app: app.task(name="a", timeout=1)(lambda: 1), "module-level variable"),
        ([], lambda app: app.on_worker_start(lambda: 1 / 0), "start hook.*ZeroDivisionError"),
        ([Misspelt()], lambda app: None, "unknown hook, 'executor'"),
    ],
)
def test_a_worker_that_cannot_work_says_why(lab, plugins, spoil, cause):
    app = lab.app(plugins=plugins)
    spoil(app)
    with pytest.raises(ConfigError, match=cause), app.running():
        pass


def test_an_app_spans_modules(lab):
    (lab.folder / "shop").mkdir()
    (lab.folder / "shop/main.py").write_text(
        "from broker_sched import App\napp = App(include=['shop.mail'])\n"
    )
    (lab.folder / "shop/mail.py").write_text(
        "from shop.main import app\n@app.task(queue='mail')\ndef send(): return 'sent'\n"
    )
    lab.fleet(app="shop/main.py")
    assert lab.client.submit("shop.mail.send", queue="mail").result(30) == "sent"
