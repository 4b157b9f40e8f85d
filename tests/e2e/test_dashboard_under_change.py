"""The dashboard while jobs, queues and workers come and go: what it hits, and what it says."""

import itertools
import signal

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import browser_page, button, notice, press
from tests.support.lab import Lab, until
from tests.support.nginx import nginx
from tests.support.pages import blocks
from tests.support.proxy import Proxy


@pytest.fixture
def page(lab):
    with browser_page(lab.server(http_port=0).http_url) as it:
        yield it


def fail(lab, job_id, **fields):
    return lab.ended(lab.client.submit("fail.unless", args=["never"], id=job_id, **fields))


def states(lab):
    return {job["id"]: job["state"] for job in lab.client.request("jobs.list")["jobs"]}


def test_going_back_keeps_the_ticked_job_and_the_filter(lab, page):
    lab.worker()
    fail(lab, "older")
    fail(lab, "ticked")
    page.goto("/jobs?state=failed")
    page.get_by_label("Select ticked").check()
    page.locator("tr", has_text="ticked").get_by_role("link").click()
    expect(page.locator("h1")).to_contain_text("ticked")
    fail(lab, "newer")
    page.go_back()
    expect(page.locator("tbody tr")).to_have_count(3)
    press(page, "Purge selected")
    expect(page.get_by_role("listitem")).to_contain_text(["ticked"])
    button(page, "Purge 1 job").dblclick()
    notice(page).to_have_text("Purged 1 job.")
    assert states(lab).keys() == {"older", "newer"}
    page.go_back()
    expect(page.locator("h1")).to_have_text("Jobs")

    page.get_by_label("Task").fill("other")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No job matches")).to_be_visible()
    page.go_back()
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.get_by_label("Task")).to_have_value("")


def test_a_confirmed_filter_hits_only_what_was_counted(lab, page):
    lab.worker("--concurrency", "2")
    counted = [lab.client.submit("gated", args=[n, "first"]) for n in range(2)]
    until(lambda: list(states(lab).values()) == ["running"] * 2)
    later = [lab.client.submit("gated", args=[n, "second"]) for n in range(2)]
    page.goto("/jobs?state=running&until=2999-01-01")
    press(page, "Cancel all that match")
    expect(page.locator("h1")).to_have_text("Cancel 2 jobs?")
    lab.open_gate("first")
    until(lambda: sorted(states(lab).values()) == ["running"] * 2 + ["succeeded"] * 2)
    press(page, "Cancel 2 jobs")
    notice(page).to_contain_text("Cancelled 0 jobs. Left alone")
    assert not any(job.status().is_cancelling for job in counted + later)

    page.get_by_label(f"Select {later[0].id}").check()
    press(page, "Cancel selected")
    press(page, "Cancel 1 job")
    notice(page).to_contain_text("Running, and told to stop: 1.")
    lab.open_gate("second")
    expect(page.locator("tbody .badge")).to_have_text(["succeeded"] * 2)  # They left the list.


def test_rows_stay_put_and_a_button_acts_once_and_keeps_the_focus(lab, page):
    page.goto("/queues")
    pause = button(page, "Pause default")
    place = pause.bounding_box()
    lab.client.request("queues.pause", {"name": "another"})
    expect(page.get_by_text("The list has changed")).to_be_visible()
    assert pause.bounding_box() == place
    pause.focus()
    page.keyboard.press("Enter")
    notice(page).to_contain_text("Queue “default” is paused")
    expect(page.locator("tr", has_text="default")).to_be_focused()

    job = lab.client.submit("noop", delay=600)
    page.goto(f"/jobs/show?id={job.id}")
    button(page, "Cancel").hover()
    job.cancel()
    expect(page.locator("h1")).to_contain_text("cancelled")
    page.mouse.down()
    page.mouse.up()
    notice(page).to_contain_text("had finished already")

    schedule = {"name": "s", "every": 90_000, "overlap": "skip", "job": {"task": "noop"}}
    lab.client.request("schedules.put", schedule)
    page.goto("/schedules/show?name=s")
    button(page, "Trigger").dblclick()
    notice(page).to_have_text("Schedule “s” is triggered.")
    assert sorted(states(lab).values()) == ["cancelled", "queued"]
    press(page, "Trigger")
    notice(page).to_contain_text("was skipped")

    expect(page.get_by_label("Expression")).to_have_value("1 d 1 h")
    lab.client.request("schedules.edit", {"name": "s", "changes": {"cron": "0 9 * * *"}})
    page.get_by_label("Overlap").select_option("queue")
    press(page, "Save")
    notice(page).to_contain_text("saved")
    expect(page.locator("dl")).to_contain_text("0 9 * * *")
    lab.client.request("schedules.edit", {"name": "s", "changes": {"cron": "0 8 * * *"}})
    page.get_by_label("Expression").fill("0 7 * * *")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("has set timing to “0 8 * * *”")
    press(page, "Save")
    expect(page.locator("dl")).to_contain_text("0 7 * * *")
    page.goto("/audit")
    expect(page.locator("tr", has_text="paused queue 'default'")).to_contain_text("the dashboard")


def test_a_page_goes_on_under_a_selection_and_shows_an_interrupted_attempt(lab, page):
    worker = lab.worker()
    job = lab.client.submit("chatty", args=["<b>began</b>"], kwargs={"gate": "open"})
    page.goto(f"/jobs/show?id={job.id}")
    page.locator("h1 small").select_text()
    expect(page.locator("pre.log")).to_contain_text("<b>began</b>, in attempt 1")
    expect(page.locator("dl")).to_contain_text("1,249,993 of 2,000,000")
    assert page.evaluate("getSelection().toString()") == job.id
    for pid in [*worker.descendants(), worker.popen.pid][::-1]:
        psutil.Process(pid).kill()
    lab.worker()
    expect(page.locator("li.interrupted")).to_contain_text("Attempt 1")
    expect(page.locator("li.running")).to_be_visible()
    press(page, "Cancel")
    expect(page.locator("h1")).to_contain_text("cancelling")
    lab.open_gate("open")
    expect(page.locator("h1")).not_to_contain_text("cancelling")
    assert "s3cret" not in page.content()


def test_trouble_with_the_broker_or_the_server_is_named(lab):
    with Proxy(lab.url) as proxy:
        server = lab.server(http_port=0, url=proxy.url)
        with browser_page(server.http_url) as page:
            page.goto("/schedules")
            live, footer = expect(page.locator("#live")), page.locator("footer")
            live.to_have_text("Live")
            proxy.freeze()
            expect(footer).to_contain_text("the broker does not confirm")
            live.to_have_text("Behind")
            proxy.is_down = True
            proxy.cut()
            page.goto("/limits")
            expect(footer).to_contain_text("has lost the broker")
            proxy.is_down = False
            live.to_have_text("Live")
            server.stop(signal.SIGKILL)
            live.to_have_text("Not updating")
            expect(footer.get_by_text("The server does not answer")).to_be_visible()


def test_an_alarm_is_named_and_no_worker_is_blamed(private_broker, tmp_path):
    with private_broker() as broker, Lab(broker.url, tmp_path, removes_namespace=False) as lab:
        lab.worker()
        root = lab.server(http_port=0).http_url

        def text(path):
            return httpx.get(root + path, timeout=30).text

        until(lambda: "badge live" in text("/workers"))
        broker.rabbitmqctl("set_vm_memory_high_watermark", "0")
        until(lambda: "low on memory" in text("/dead"))
        until(lambda: "badge live" not in text("/workers"))
        assert "badge unheard" in text("/workers")
        assert "stopped sending" not in text("/")
        assert "no worker" not in text("/queues")


def test_two_servers_on_postgresql_and_quorum_queues_behind_tls_and_a_prefix(
    postgres, broker_url, tmp_path
):
    with Lab(broker_url, tmp_path) as lab:
        lab.settings |= {"database_url": postgres.new_database(), "queue_type": "quorum"}
        servers = [lab.server(http_port=0, api_token="full") for _ in range(2)]
        lab.worker()
        (location,) = blocks("docs/dashboard.md", "nginx")
        proxy = lab.enter_context(nginx(tmp_path, location, *(each.http_url for each in servers)))
        page = lab.enter_context(browser_page(root := f"{proxy}/sched/"))
        fail(lab, "broken")
        page.goto("dead")
        page.get_by_label("API token").fill("full")
        page.keyboard.press("Enter")
        press(page, "Replay")
        form = dict(page.evaluate("[...new FormData(document.querySelector('.dialog'))]"))
        press(page, "Replay 1 job")
        notice(page).to_have_text("Replayed 1 job.")
        assert lab.ended("broken")["generation"] == 2
        for _ in servers:  # nginx takes them in turn.
            assert "Replayed 1 job." in page.request.post("confirm/dead.replay", form=form).text()
        assert lab.ended("broken")["generation"] == 2

        lab.client.submit_run({"name": "w", "steps": {"a": {"task": "noop"}}}, id="w").result(30)
        page.goto("runs/show?id=w")
        expect(page.locator("svg a.succeeded")).to_be_visible()
        places = page.locator("[href]").evaluate_all("all => all.map(a => a.getAttribute('href'))")
        for place in set(places) - {"#main"}:
            answer = page.request.get(f"runs/{place}")
            assert (answer.ok, answer.url.startswith(root)) == (True, True), place

        (cookie,) = [each for each in page.context.cookies() if "login" in each["name"]]
        assert cookie["secure"]
        assert page.request.post("logout").ok
        expect(page.locator("#live")).to_have_text("Logged out")
        for server, path in itertools.product(servers, ("/api/v1/jobs", "/metrics")):
            stolen = {"Cookie": f"{cookie['name']}={cookie['value']}"}
            assert httpx.get(server.http_url + path, headers=stolen).status_code == 401


def test_two_dashboards_on_one_host_keep_their_logins(lab, tmp_path):
    (tmp_path / "other").mkdir()
    other = lab.enter_context(Lab(lab.url, tmp_path / "other"))
    servers = [
        lab.server(http_port=0, api_token="one"),
        other.server(http_port=0, api_token="two", api_read_token="two"),
    ]
    with httpx.Client() as browser:  # Like a browser, it ignores the port of a cookie.
        for server, token in zip(servers, ("one", "two"), strict=True):
            browser.post(f"{server.http_url}/login", data={"token": token})
        assert [browser.get(f"{each.http_url}/").status_code for each in servers] == [200, 200]
        browser.post(f"{servers[0].http_url}/login", data={"token": "a-guess"})
    assert "a-guess" not in servers[0].says("a wrong token came from 127.0.0.1").output
    servers[1].says("API_READ_TOKEN equals API_TOKEN")
