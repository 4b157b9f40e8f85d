"""Runs the README's program, the example apps, and the manual's tests and HTTP calls."""

import shlex
import sys

import httpx

from tests.support.lab import ROOT
from tests.support.pages import blocks


def test_the_readmes_program_needs_no_setting(lab):
    (lab.folder / "tasks.py").write_text(blocks("README.md")[0])
    done = lab.run(sys.executable, "tasks.py", url=None, database_url=None)
    assert (done.stdout, done.stderr) == ("5\n", "")


def test_the_shop_example(lab):
    (lab.folder / "shop.py").write_text((ROOT / "workers/shop.py").read_text())
    worker = lab.fleet(app="shop:app")
    assert lab.run(sys.executable, "shop.py").stdout.startswith("charged 12.50\nchecksum ")
    worker.says("sent the receipt for order 17")


def test_the_orders_example(lab):
    (lab.folder / "orders.py").write_text((ROOT / "workers/orders.py").read_text())
    lab.fleet(app="orders:app")
    done = lab.run(sys.executable, "orders.py")
    assert done.stdout == "paid in time: True\nthe other order: expired\n"


def test_the_tenants_example(lab):
    (lab.folder / "tenants.py").write_text((ROOT / "workers/tenants.py").read_text())
    worker = lab.fleet(app="tenants:app")
    small, _, prices = lab.run(sys.executable, "tenants.py").stdout.splitlines()
    assert (small, prices[-3:]) == ("the small import: Corner Shop", ": 1")
    assert lab.cli("jobs", "cancel", "--meta", "tenant=acme", "--yes").returncode == 0
    worker.says("reindexing tiny").says("'tiny': 4")


def test_the_approvals_example(lab):
    (lab.folder / "approvals.py").write_text((ROOT / "workers/approvals.py").read_text())
    worker = lab.fleet(app="approvals:app")
    for order, approved, result in (
        (17, "true", "shipped as parcel-17"),
        (18, "false", "refunded"),
    ):
        job_id = lab.cli(
            "submit", "approvals.fulfil", order, 250_000, "--key", order
        ).stdout.strip()
        by_key = "--task", "approvals.fulfil", "--key", order
        lab.cli("jobs", "signal", *by_key, "approval", f'{{"approved": {approved}}}')
        assert lab.client.job(job_id).result(30) == result
    worker.says("refunded 250000 cents")


def test_the_crawl_example(lab):
    (lab.folder / "crawl.py").write_text((ROOT / "workers/crawl.py").read_text())
    for folder in ("site/a/b/c/d/e", "site/f", "site"):
        (lab.folder / folder).mkdir(parents=True, exist_ok=True)
        (lab.folder / folder / "page").touch()
    lab.fleet("--concurrency", 1, app="crawl:app")
    assert lab.cli("submit", "crawl.crawl", "site", "--wait").stdout == "3\n"


def test_the_wordcount_example_and_its_schedule(lab):
    (lab.folder / "wordcount.py").write_text((ROOT / "workers/wordcount.py").read_text())
    (lab.folder / "a.md").write_text("Queue queue retry")
    (lab.folder / "b.md").write_text("queue")
    lab.start("server", "wordcount:app").says("server is ready")
    lab.worker(app="wordcount:app")
    assert lab.run(sys.executable, "wordcount.py", ".").stdout == "{'queue': 3, 'retry': 1}\n"
    (run_id,) = lab.client.request("schedules.trigger", {"name": "weekly-report"})["ids"]
    assert "top" in lab.client.get_run(run_id).result(30)


def test_the_tests_in_the_page_on_testing(lab):
    shop, *tests = blocks("docs/testing.md")
    (lab.folder / "shop.py").write_text(shop)
    (lab.folder / "test_shop.py").write_text("\n".join(tests))
    assert "3 passed" in lab.run(sys.executable, "-m", "pytest", "test_shop.py").stdout


def test_the_calls_that_open_the_page_on_the_http_api(lab):
    (lab.folder / "tasks.py").write_text(blocks("README.md")[0])
    server = lab.server(http_port=0)
    lab.worker(app="tasks:app")
    commands = blocks("docs/http-api.md", "sh")[0].replace("localhost:8081", server.http_url)
    submit, wait = map(shlex.split, commands.splitlines())

    _curl, url, _option, body = submit
    as_curl_sends_it = {"content-type": "application/x-www-form-urlencoded"}
    answer = httpx.post(url, content=body, headers=as_curl_sends_it)
    assert (answer.status_code, answer.json().keys()) == (202, {"id", "state"})

    _curl, url = wait
    status = httpx.get(url, timeout=30).json()
    assert (status["id"], status["state"], status["result"]) == ("sum-1", "succeeded", 5)
