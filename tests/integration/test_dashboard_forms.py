"""What the dashboard's forms do and report, with no browser."""

import contextlib
import html
import re
import sqlite3

import httpx
import pytest

from tests.support.lab import until
from tests.support.proxy import Proxy


@pytest.fixture
def site(lab):
    def start(**settings):
        root = lab.server(http_port=0, **settings).http_url
        return lab.enter_context(httpx.Client(base_url=root, follow_redirects=True, timeout=60))

    return start


def field(page, name):
    return html.unescape(re.search(f'name="{name}" value="([^"]*)"', page.text)[1])


def notice(page):
    found = re.search('id="notice"[^>]*>([^<]*)', page.text)
    return found and html.unescape(found[1])


def test_a_form_whose_outcome_is_unknown_does_not_act_again(lab, site):
    proxy = lab.enter_context(Proxy(lab.url))
    web = site(url=proxy.url, submit_timeout=0.5)
    form = {"ticket": "t", "task": "noop", "queue": "default", "priority": "4"}
    proxy.is_down = True
    proxy.cut()
    assert web.post("/submit", data=form).status_code == 503
    assert "sent before" in notice(web.post("/submit", data=form))


def test_a_job_that_is_run_again_leaves_its_fair_key_and_no_secret_behind(lab, site):
    web = site()
    first = lab.client.submit("noop", kwargs={"token": "abc"}, fair_key="acme")
    until(lambda: lab.client.request("jobs.list")["jobs"])
    form = {"like": first.id, "task": "noop", "queue": "default", "priority": "4"}
    refused = web.post("/submit", data=form | {"ticket": "a", "kwargs": '{"token": "***"}'})
    assert "stands for a hidden secret" in refused.text
    page = web.post("/submit", data=form | {"ticket": "b", "kwargs": '{"text": "***Hi***"}'})
    job = lab.client.request("jobs.get", {"id": page.url.params["id"]})["job"]
    assert (job["kwargs"], "fair_key" in job) == ({"text": "***Hi***"}, False)


def test_a_replay_counts_each_step_of_the_runs_that_it_resumes(lab, site):
    web = site()
    worker = lab.worker()
    steps = {"task": "fail.unless", "for_each": ["never"] * 501}
    run = lab.client.request("runs.submit", {"name": "w", "steps": {"fan": steps}})
    until(lambda: lab.client.request("runs.get", {"id": run["id"]})["state"] == "failed", 90)
    worker.stop()
    form = {"ticket": "t", "state": "failed"}
    question = web.get("/confirm/dead.replay", params=form)
    assert "Replay 502 jobs?" in question.text
    form["selection"] = field(question, "selection")
    assert notice(web.post("/confirm/dead.replay", data=form)) == "Replayed 502 jobs."


def test_what_is_set_aside_is_named_on_every_page_and_can_be_discarded(lab, site):
    web = site()
    lab.publish(b"junk", exchange=lab.names.events)
    until(lambda: "Set aside, and waiting for you: 1." in web.get("/jobs").text)
    page = web.get("/repairs")
    form = {name: field(page, name) for name in ("id", "next", "ticket")}
    page = web.post("/do/aside.discard", data=form)
    assert notice(page) == f"“{form['id']}” is discarded."
    assert "Nothing is set aside" in page.text


def test_a_login_that_cannot_be_checked_is_not_called_read_only(lab, site):
    token = "t" * 32
    web = site(api_token=token)
    web.post("/login", data={"token": token})
    with contextlib.closing(sqlite3.connect(lab.database, timeout=30)) as database:
        database.execute("DROP TABLE spent_tickets")
    page = web.post("/do/queues.pause", data={"ticket": "t", "name": "default"})
    assert page.status_code == 503
    assert "cannot check your login" in page.text
    assert "read-only" not in page.text
