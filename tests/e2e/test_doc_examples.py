"""Runs the Python in the manual. Each page gets the context that its examples take for granted."""

import re
import shutil
import sys
import textwrap

import psutil
import pytest

from tests.support.lab import ROOT
from tests.support.pages import blocks

COMMON = """
import asyncio, json, time, types
from datetime import timedelta
from broker_sched import *

app = App()
def task(name):
    return app.task(name=name)(lambda *args: args)
"""

# A line `$N` stands for the page's block N.
PAGES = {
    "docs/tasks.md": """
        import pathlib
        for file in ("mail", "reports"):
            pathlib.Path("shop").mkdir(exist_ok=True)
            pathlib.Path(f"shop/{file}.py").touch()
        DSN, closed = "", []
        ConnectionPool = lambda _: types.SimpleNamespace(close=lambda: closed.append(1))
        $0
        $1
        $2
        with app.running():
            (job := export.submit(3)).result(30)
            assert job.status().progress.total == 3
        assert closed
    """,
    "docs/submitting.md": """
        import aio_pika, os
        @app.task(name="mail.send", queue="mail")
        def send(to: str) -> str:
            return to
        order, session = types.SimpleNamespace(), types.SimpleNamespace(commit=list)
        async def main():
            $0
            assert [each.result(30) for each in jobs] == ["a@example.org", "b@example.org"]
            $1
            assert app.job(order.mail_job_id).result(30) == "a@example.org"
            url = os.environ["BROKER_SCHED_URL"]
            async with await aio_pika.connect(url) as my_aio_pika_connection:
                $2
            assert app.job(job.id).result(30) == "a@example.org"
        with app.running():
            asyncio.run(main())
    """,
    "docs/timed-jobs.md": """
        remind, expire, user, number = task("remind"), task("expire"), "a", 17
        with app.running():
            $0
            $1
            jobs = Client().request("jobs.list", {"state": "cancelled"})["jobs"]
            assert [each["key"] for each in jobs] == ["order-17"]
    """,
    "docs/cancelling.md": """
        @app.task
        def task(rows):
            $1
            return "done"
        flow = Workflow("w")
        flow.step("later", task.options(delay=60), [])
        with app.running():
            job, run = task.options(delay=60).submit([]), app.submit_run(flow)
            $0
            assert job.status().state == run.status().state == "cancelled"
            assert task.submit([1]).result(30) == "done"
    """,
    "docs/failures.md": """
        bank = types.SimpleNamespace(is_busy=lambda: False, has_refused=bool)
        $0
        with app.running():
            job = charge.submit(1)
        with app.running():
            assert (job.status().state, job.status().attempt) == ("failed", 1)
    """,
    "docs/limits.md": """
        $0
        with app.running():
            assert charge.submit(1, 100).result(30) is None
    """,
    "docs/schedules.md": """
        report, poll, nightly_workflow = task("report"), task("poll"), Workflow("nightly")
        nightly_workflow.step("only", report)
        $0
        with app.running():
            $1
            assert len(Client().request("schedules.list")["schedules"]) == 4
    """,
    "docs/workflows.md": """
        list_regions, total, merge, notify, alert = map(task, "abcde")
        app.task(name="f", queue="mail")(lambda: None)
        with app.running():
            $0
            assert run.result()["merge"] == [[[2027]]]
    """,
    "docs/metrics.md": """
        with app.running():
            $0
            assert stats.total == 0
    """,
    "docs/plugins.md": """
        import sys
        $0
        app = App(plugins=[sys.modules[__name__]])
        try:
            task("a").submit()
        except InvalidJob as error:
            refusal = str(error)
        assert "needs meta.tenant" in refusal
    """,
    "docs/wire-protocol.md": """
        import os, pika
        app.task(name="tasks.add")(lambda a, b: a + b)
        url = pika.URLParameters(os.environ["BROKER_SCHED_URL"])
        with app.running(), pika.BlockingConnection(url) as connection:
            channel = connection.channel()
            $0
            assert app.job("sum-1").result(30) == 5
    """,
}
RUN_ELSEWHERE = {"docs/testing.md", "docs/writing-a-plugin.md"}


def test_no_page_is_left_out():
    pages = {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md")}
    assert set(filter(blocks, pages)) == PAGES.keys() | RUN_ELSEWHERE
    for page, context in PAGES.items():
        assert context.count("$") == len(blocks(page)), page


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page(lab, page):
    program = re.sub(
        r"(?m)^( *)\$(\d)$",
        lambda place: textwrap.indent(blocks(page)[int(place[2])], place[1]),
        COMMON + textwrap.dedent(PAGES[page]),
    )
    (lab.folder / "example.py").write_text(program.replace('"sched.', f'"{lab.namespace}.'))
    done = lab.run(sys.executable, "example.py")
    assert done.returncode == 0, done.stderr


def test_the_django_example_submits_on_commit_and_closes_its_connections(lab):
    shutil.copytree(ROOT / "workers/django_site", lab.folder, dirs_exist_ok=True)
    worker = lab.fleet(app="jobs:app")
    done = lab.run(sys.executable, "buy.py")
    assert done.stdout == "the card was refused\nconfirmed to b@example.org\n", done.stderr
    assert len(lab.client.request("jobs.list")["jobs"]) == 1
    files = psutil.Process(*worker.descendants()).open_files()
    assert not [file for file in files if file.path.endswith("store.db")]
