"""What an operator does at night, in a real browser."""

import re
import signal

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import browser_page
from tests.support.lab import until

MARKUP = "<img src=x onerror=alert(1)>\"'{{7*7}}/?&#é"
EMPTY_PAGES = {
    "/": "nothing in this window",
    "/jobs": "No jobs yet",
    "/dead": "No dead letters",
    "/runs": "No runs yet",
    "/schedules": "No schedules",
    "/workers": "No workers",
    "/queues": "no worker",
}


@pytest.fixture
def page(lab):
    with browser_page(lab.server(http_port=0, trace_url="http://j.test/{trace_id}").http_url) as it:
        yield it


def press(page, name, within=None):
    (within or page).get_by_role("button", name=name, exact=True).click()


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_an_operator_finds_what_failed_and_why_and_puts_it_right(lab, page):
    lab.worker()
    jobs = [lab.client.submit("fail.unless", args=["bank"]) for _ in range(3)]
    other = lab.client.submit("odd", args=["exit"])
    lab.publish(b"no JSON", message_id="garbage")
    for job in [*jobs, other, "garbage"]:
        lab.ended(job)

    page.goto("/")
    page.get_by_role("link", name="failed 5").click()
    group = page.locator("article", has_text="KeyError")
    group.get_by_text("See an example").click()
    expect(page.locator("pre", has_text="raise KeyError(gate)")).to_be_visible()
    expect(page.locator("pre", has_text='["bank"]')).to_be_visible()

    lab.open_gate("bank")
    page.go_back()
    press(page, "Replay", group)
    press(page, "Replay 3 jobs")
    expect(page.get_by_role("status")).to_have_text("Replayed 3 jobs.")
    assert [job.result(30) for job in jobs] == ["mended"] * 3

    press(page, "Purge", page.locator("article", has_text="(unreadable)"))
    press(page, "Purge 1 job")
    expect(page.locator("article")).to_have_count(1)
    assert other.status().state == "failed"


def test_a_purge_asks_again_if_more_have_failed(lab, page):
    lab.worker()
    later = lab.client.submit("fail.when", args=["later"], max_retries=0)
    lab.ended(lab.client.submit("odd", args=["exit"]))
    page.goto("/jobs?state=failed")
    press(page, "Purge all that match")
    lab.open_gate("open")
    lab.ended(later)
    press(page, "Purge 1 job")
    expect(page.locator("h1")).to_have_text("Purge 2 jobs?")


def test_jobs_are_filtered_selected_and_cancelled(lab, page):
    for number in range(3):
        lab.client.submit("noop", id=f"job-{number}", key=f"key-{number}", delay=3600)
    lab.client.submit("add", id="queued", queue="default").status()
    until(lambda: len(lab.client.request("jobs.list")["jobs"]) == 4)

    assert lab.client.request("jobs.list", {"key": "", "error_type": ""})["jobs"] == []

    page.goto("/")
    expect(page.get_by_text("No worker serves the queue default")).to_be_visible()
    page.goto("/jobs")
    page.get_by_label("Task").fill(" noop ")
    page.get_by_label("Since").fill("yesterday")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("since must be ISO 8601")
    page.get_by_label("Since").fill("15 MIN")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(3)

    page.get_by_label("Select job-1").check()
    press(page, "Cancel selected")
    press(page, "Cancel 1 job")
    expect(page.get_by_role("status")).to_have_text("Cancelled 1 job.")
    press(page, "Cancel all that match")
    late = lab.client.submit("noop", delay=3600)
    assert late.status().state == "scheduled"
    press(page, "Cancel 2 jobs")
    expect(page.get_by_role("status")).to_have_text("Cancelled 2 jobs.")
    assert late.status().state == "scheduled"

    page.get_by_label("Id", exact=True).fill("job-2")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text("cancelled")


def test_a_run_is_drawn_live_and_resumed(lab, page):
    lab.worker()
    steps = {
        "first": {"task": "gated", "args": ["first"]},
        "each": {"task": "echo", "for_each": list(range(20)), "after": ["first"]},
        "last": {"task": "fail.unless", "args": ["mend"], "after": ["each"]},
    }
    run = lab.client.submit_run({"name": "nightly", "steps": steps})
    page.goto("/runs")
    page.get_by_role("link", name="nightly").click()
    expect(page.locator("svg a.running")).to_contain_text("first")
    lab.open_gate("open")
    expect(page.locator("svg a.failed")).to_contain_text("last")
    expect(page.locator("svg a")).to_have_count(3)
    expect(page.locator("svg a", has_text="each")).to_contain_text("20/20")

    lab.open_gate("mend")
    press(page, "Resume")
    expect(page.locator("svg a.succeeded")).to_have_count(3)
    assert run.result(30)["last"] == "mended"


def test_schedules_and_queues_are_steered(lab, page):
    schedule = {"name": "report", "cron": "0 9 1 1 *", "job": {"task": "noop"}}
    lab.client.request("schedules.put", schedule)
    page.goto("/schedules")
    press(page, "Trigger")
    press(page, "Pause")
    page.get_by_role("link", name="report").click()
    expect(page.locator("h1")).to_contain_text("paused")
    expect(page.get_by_role("link", name="noop")).to_have_count(1)

    page.get_by_label("Expression").fill("61 * * * *")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page.get_by_label("Expression")).to_have_value("61 * * * *")
    page.get_by_label("Kind").select_option("every")
    page.get_by_label("Expression").fill("2h")
    press(page, "Save")
    expect(page.locator("dl")).to_contain_text("every 2 h")

    page.goto("/queues")
    press(page, "Pause")
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    assert lab.client.request("queues.list")["queues"][0]["paused"]


def test_a_refresh_changes_rows_and_moves_none(lab, page):
    first = lab.client.submit("noop", delay=3600)
    first.status()
    page.goto("/jobs")
    lab.client.submit("add", delay=3600)
    first.cancel()
    expect(page.locator("tbody tr")).to_contain_text(["cancelled"])
    expect(page.get_by_text("The list has changed")).to_be_visible()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_text("The list has changed").click()
    expect(page.locator("tbody tr")).to_have_count(2)


def test_text_stays_text_and_secrets_stay_out_on_a_phone(lab, page):
    lab.worker()
    parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    body = {"task": "fail.unless", "id": MARKUP, "args": [MARKUP * 20], "description": MARKUP}
    body["meta"] = {"password": "s3cret", "triage": {"verdict": "URGENT", "reason": MARKUP}}
    lab.publish(body, headers={"traceparent": parent})
    lab.ended(MARKUP)
    lab.client.submit_run({"name": MARKUP, "steps": {"<b>": {"task": "noop"}}}).result(30)
    page.set_viewport_size({"width": 360, "height": 700})
    for place, link in [("/runs", MARKUP), ("/dead", "See an example"), ("/jobs", "fail.unless")]:
        page.goto(place)
        assert fits(page)
        page.get_by_role("link", name=link).click()
        expect(page.locator("h1")).to_contain_text(MARKUP)
        assert page.locator("main img, main b").count() == 0
        assert fits(page)
    expect(page.locator("dl").last).to_contain_text("URGENT")
    assert "s3cret" not in page.content()
    trace = page.get_by_role("link", name=parent.split("-")[1])
    expect(trace).to_have_attribute("href", f"http://j.test/{parent.split('-')[1]}")


def test_empty_pages_say_so_in_both_themes_and_the_keyboard_reaches_them(page):
    for place, words in EMPTY_PAGES.items():
        page.goto(place)
        expect(page.locator("main")).to_contain_text(words)
    colour = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(colour)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(colour) != light
    for key in ["Tab"] * 4 + ["Enter"]:
        page.keyboard.press(key)
    expect(page.locator("h1")).to_have_text("Jobs")
    assert page.goto("/jobs/show?id=nobody").status == 404


def test_a_token_is_asked_for_and_the_second_one_only_reads(lab):
    root = lab.server(http_port=0, api_token="full", api_read_token="read").http_url
    with browser_page(root) as page:

        def log_in(token):
            page.get_by_label("API token").fill(token)
            page.keyboard.press("Enter")

        page.goto("/queues")
        log_in("guess")
        expect(page.get_by_role("alert")).to_be_visible()
        log_in("read")
        expect(page.locator("h1")).to_have_text("Queues")
        expect(page.get_by_role("button", name="Pause")).to_have_count(0)
        assert page.request.post("/do/queues.pause", form={"name": "default"}).status == 403

        press(page, "Log out")
        log_in("full")
        page.get_by_role("navigation").get_by_text("Queues").click()
        foreign = {"form": {"name": "default"}, "headers": {"Origin": "http://other.test"}}
        assert page.request.post("/do/queues.pause", **foreign).status == 403
        press(page, "Pause")
        expect(page.get_by_role("status")).to_contain_text("paused")

        elsewhere = {"next": "//other.test", "task": "noop"}
        assert "other.test" not in page.request.post("/do/dead.purge", form=elsewhere).text()


def test_the_demo_keeps_a_shop_busy_behind_the_dashboard(lab):
    demo = lab.start("demo", "--serve", http_port=0).says("Watch it at")
    root = re.search(r"Watch it at (\S+)", demo.output)[1]
    until(lambda: "photo.resize" in httpx.get(f"{root}/dead").text)
    until(lambda: "mail.send" in httpx.get(f"{root}/jobs?state=succeeded").text)
    assert demo.stop(signal.SIGINT) == 130
    assert "Traceback" not in demo.output
