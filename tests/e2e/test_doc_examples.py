"""Runs the Python in the manual, and checks the output that the pages show."""

import re
import sys
import textwrap

import pytest

from tests.support.lab import ROOT
from tests.support.pages import blocks

# What the shorter examples take for granted. It comes after a page's opening program, which
# therefore has to run with its own imports alone.
COMMON = """
import asyncio, json, time, types
from datetime import timedelta
from broker_sched import *

if "app" not in globals():
    app = App()
def task(name):
    return app.task(name=name)(lambda *args: args)
"""

# The context of each page's shorter examples. A line `$N` stands for the page's block N.
# A page that shows `$ python FILE` opens with that program, and its block 0 is not listed.
PAGES = {
    "docs/tasks.md": """
        import pathlib
        for file in ("mail", "reports"):
            pathlib.Path("shop").mkdir(exist_ok=True)
            pathlib.Path(f"shop/{file}.py").touch()
        DSN, closed = "", []
        ConnectionPool = lambda _: types.SimpleNamespace(close=lambda: closed.append(1))
        fetch = print
        $1
        $2
        $3
        $4
        $5
        assert (invoice.prepare(1).queue, crawl(["a"])) == ("billing", 1)
        del app._registry.tasks[crawl.name]  # Its child process would run all of this file.
        with app.running():
            (job := export.submit(3)).result(30)
            assert job.status().progress.total == 3
        assert closed
    """,
    "docs/arguments.md": "",
    "docs/programs.md": """
        $1
        logging.getLogger().handlers[0].setStream(lines := __import__("io").StringIO())
        logging.info("hello")
        assert lines.getvalue() == "INFO [-] hello\\n"
    """,
    "docs/submitting.md": """
        import aio_pika, os
        order, session = types.SimpleNamespace(), types.SimpleNamespace(commit=list)
        async def main():
            $1
            assert [each.result(30) for each in jobs] == ["a@example.org", "b@example.org"]
            $2
            assert app.job(order.mail_job_id).result(30) == "a@example.org"
            url = os.environ["BROKER_SCHED_URL"]
            async with await aio_pika.connect(url) as my_aio_pika_connection:
                $3
            assert app.job(job.id).result(30) == "a@example.org"
        with app.running():
            asyncio.run(main())
    """,
    "docs/transactions.md": """
        import subprocess, sys
        $0
        command = [sys.executable, "-m", "broker_sched", "outbox"]
        outbox = lambda name: [*command, name, str(engine.url)]
        subprocess.run(outbox("create"), check=True)
        with engine.begin() as connection:
            connection.execute(text("CREATE TABLE orders (id)"))
        with app.running(), subprocess.Popen(outbox("relay")) as relay:
            try:
                assert place_order(17).result(60) == "confirmed order 17"
            finally:
                relay.terminate()
        $1
        assert not include_name("broker_sched_outbox", "table", {})
        $2
    """,
    "docs/meta.md": """
        $0
        with app.running():
            child = app.job(start_billing(17).result(60))
            assert child.result(60) == "invoice 1 of tenant 17"
    """,
    "docs/unique-jobs.md": """
        $0
        with app.running():
            saves = [on_save(7, version) for version in range(10)]
            assert saves[-1].result(60) == 9
            assert len({save.result(60) for save in saves}) < 10
    """,
    "docs/timed-jobs.md": """
        expire, number = task("expire"), 17
        with app.running():
            $1
            $2
            jobs = Client().request("jobs.list", {"state": "cancelled"})["jobs"]
            assert [each["key"] for each in jobs] == ["order-17"]
    """,
    "docs/cancelling.md": """
        $2
        flow = Workflow("w")
        flow.step("later", export.options(delay=60), [])
        with app.running():
            job = expire.options(delay=60, key="order-17").submit(17)
            run = app.submit_run(flow)
            assert job.status().state == "scheduled"
            $1
            assert job.status().state == run.status().state == "cancelled"
            assert export.submit(["a"]).result(30) == "done"
    """,
    "docs/failures.md": """
        bank = types.SimpleNamespace(is_busy=lambda: False, refund=lambda _: int("no number"))
        $1
        with app.running():
            job = refund.submit(1)
        with app.running():
            assert (job.status().state, job.status().attempt) == ("failed", 1)
    """,
    "docs/limits.md": """
        assert job.result() is None
    """,
    "docs/fairness.md": "",
    "docs/broadcast.md": "",
    "docs/durable-functions.md": """
        $1
        $2
        $3
        begun = []
        try:
            run_job(app, book.prepare(1), cancel_at="shipped", on_step=begun.append)
        except Cancelled:
            assert begun == ["charge", "refund"]
        with app.running():
            (job := account.submit()).signal("deposit", 5)
            while len(Client().request("jobs.steps", {"id": job.id})["steps"]) < 2:
                time.sleep(0.05)
    """,
    "docs/batches.md": """
        $1
        with app.running():
            good, bad = send.submit_many([("a@example.org",), ("b",)])
            assert good.result(30) == "sent to a@example.org"
        with app.running():
            assert bad.status().reason == "not_retryable"
    """,
    "docs/schedules.md": """
        poll, nightly_workflow = task("poll"), Workflow("nightly")
        nightly_workflow.step("only", report)
        $1
        with app.running():
            $2
            assert len(Client().request("schedules.list")["schedules"]) == 4
    """,
    "docs/workflows.md": """
        import pathlib
        from ruamel.yaml import YAML
        notify, alert = task("notify"), task("alert")
        app.task(name="f", queue="mail")(lambda: None)
        $1
        with app.running():
            $2
            assert run.result()["merge"] == 35
            from_file = app.submit_run(YAML(typ="safe").load(pathlib.Path("0.yaml")))
            assert from_file.result(30) == run.result()
    """,
    "docs/metrics.md": """
        with app.running():
            $0
            assert stats.total == 0
    """,
    "docs/plugins.md": """
        $1
        app = App(plugins=[RequestIds()])
        look = app.task(name="look")(lambda: request_id.get())
        with app.running():
            request_id.set("r-17")
            assert look.submit().result(30) == "r-17"
    """,
    "docs/wire-protocol.md": """
        app.task(name="tasks.add")(lambda a, b: a + b)
        with app.running():
            $0
            assert app.job("sum-1").result(30) == 5
    """,
    "docs/states.md": """
        with app.running():
            $0
            assert job.status().state == "cancelled"
    """,
    "docs/celery.md": """
        app = adopt(celery)  # The first has been loaded, and would not see a further task.
        $1
        with app.running():
            job_id = send_mail.delay("a@example.org").get(30)
            assert app.job(job_id).result(30) == "sent to a@example.org"
    """,
    "docs/guarantees.md": "",
}
RUN_ELSEWHERE = {
    "docs/django.md",
    "docs/testing.md",
    "docs/tutorial.md",
    "docs/writing-a-plugin.md",
}


def shown_run(page):
    """The file name and the output of the page's opening program, or None if it has none."""
    for session in blocks(page, "console"):
        if shown := re.fullmatch(r"\$ python (\S+)[^\n]*\n(.*)", session, re.DOTALL):
            return shown.groups()
    return None


def test_no_page_is_left_out():
    pages = {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md")}
    assert set(filter(blocks, pages)) == PAGES.keys() | RUN_ELSEWHERE
    for page, context in PAGES.items():
        assert context.count("$") + bool(shown_run(page)) == len(blocks(page)), page


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page(lab, page):
    program = re.sub(
        r"(?m)^( *)\$(\d)$",
        lambda place: textwrap.indent(blocks(page)[int(place[2])], place[1]),
        COMMON + textwrap.dedent(PAGES[page]),
    )
    file, output = shown_run(page) or ("example.py", "")
    if output:
        program = blocks(page)[0] + program
    (lab.folder / file).write_text(program.replace('"sched.', f'"{lab.namespace}.'))
    for index, text in enumerate(blocks(page, "yaml")):
        (lab.folder / f"{index}.yaml").write_text(text)
    (lab.folder / "broker_sched_celery").symlink_to(ROOT / "plugins/celery/broker_sched_celery")
    done = lab.run(sys.executable, file)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(output)
