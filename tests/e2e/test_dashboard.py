"""What an operator does at night, in a real browser."""

import random
import re
import signal
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import browser_page, button, fits, notice, press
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
    "/tasks": "No tasks",
    "/limits": "No limits",
    "/tenants": "No backlog",
    "/repairs": "Nothing is set aside",
    "/audit": "No changes",
}


@pytest.fixture
def page(lab):
    with browser_page(lab.server(http_port=0, trace_url="http://j.test/{trace_id}").http_url) as it:
        yield it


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
    press(group, "Replay")
    press(page, "Replay 3 jobs")
    notice(page).to_have_text("Replayed 3 jobs.")
    assert [job.result(30) for job in jobs] == ["mended"] * 3

    press(page.locator("article", has_text="(unreadable)"), "Purge")
    press(page, "Purge 1 job")
    expect(page.locator("article")).to_have_count(1)
    assert other.status().state == "failed"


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
    page.get_by_label("since").fill("yesterday")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Since must be ISO 8601")
    page.get_by_label("since").fill("15 MIN")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(3)

    page.get_by_label("Select job-1").check()
    press(page, "Cancel selected")
    press(page, "Cancel 1 job")
    notice(page).to_have_text("Cancelled 1 job.")
    press(page, "Cancel all that match")
    late = lab.client.submit("noop", delay=3600)
    assert late.status().state == "scheduled"
    press(page, "Cancel 2 jobs")
    notice(page).to_have_text("Cancelled 2 jobs.")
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
    expect(page.locator("svg a", has_text="each")).to_contain_text("20 succeeded")

    lab.open_gate("mend")
    press(page, "Resume")
    expect(page.locator("svg a.succeeded")).to_have_count(3)
    assert run.result(30)["last"] == "mended"


CROSSINGS = """() => {
    const rects = [...document.querySelectorAll("[data-step] rect")];
    const boxes = rects.map(rect => rect.getBoundingClientRect());
    return [...document.querySelectorAll(".edges path")].map(path => {
        for (let at = 8; at < path.getTotalLength() - 8; at += 4) {
            const {x, y} = path.getPointAtLength(at).matrixTransform(path.getScreenCTM());
            const isInside = b => b.left < x && x < b.right && b.top < y && y < b.bottom;
            if (boxes.some(isInside)) return true;
        }
        return false;
    });
}"""


def test_a_graph_is_true_and_opens_at_what_needs_attention(lab, page):
    lab.worker()

    def show(name, steps):
        steps = {name: {"task": "noop", **step} for name, step in steps.items()}
        run = lab.client.submit_run({"name": name, "steps": steps}, id=name)
        until(lambda: run.status().state.is_final, 60)
        page.goto(f"/runs/show?id={name}")

    rng, tangle = random.Random(1), {}
    for number in range(30):
        tangle[f"s{number}"] = {"after": rng.sample(list(tangle), min(number, 2))}
    show("tangle", tangle)
    assert page.evaluate(CROSSINGS) == [False] * 57

    broken = {"task": "fail.unless", "args": ["never"]}
    chain = {f"s{n}": {"after": [f"s{n - 1}"] * bool(n)} for n in range(150)}
    show("chain", chain | {"s30": chain["s30"] | broken, "late": broken | {"after": ["s20"]}})
    failed = page.locator("svg a.failed").first
    expect(failed).to_be_in_viewport()
    expect(page.locator("#steps tbody .badge.failed")).to_have_count(2)
    expect(page.get_by_text("120 of 151 steps")).to_be_visible()
    expect(page.locator("#timeline tbody tr")).to_have_count(32)
    press(page, "Fit")
    expect(page.locator("[data-step=s0]")).to_be_in_viewport()
    page.get_by_label("Show the steps around").focus()
    page.keyboard.press("Enter")
    expect(page.locator("[data-step=s149]")).to_be_attached()

    show("fan", {"each": {"task": "invert", "for_each": [1, 0, 1, 0, 1]}})
    page.locator("svg a", has_text="2 failed of 5").click()
    expect(page.locator("tbody")).to_contain_text("each/1")
    expect(page.locator("tbody")).not_to_contain_text("succeeded")
    page.goto("/jobs/show?id=fan/each")
    expect(page.get_by_text("This step fans out")).to_be_visible()

    show("purged", {f"s{n}": broken for n in range(8)})
    lab.client.request("dead.purge", {"run_id": "purged"})
    page.reload()
    expect(page.locator("svg a")).to_contain_text("8 failed, purged")
    expect(button(page, "Resume")).to_be_visible()


def test_a_job_is_submitted_edited_and_followed_to_its_task(lab, page):
    lab.worker()
    page.goto("/submit?task=add")
    page.get_by_label("Arguments").fill("[2, 3")
    press(page, "Submit")
    expect(page.get_by_role("alert")).to_contain_text("Args must be JSON")
    page.get_by_label("Arguments").fill("[2, 3]")
    page.get_by_label("Meta").fill('{"password": "s3cret"}')
    button(page, "Submit").dblclick()
    expect(page.locator("pre", has_text="5")).to_be_visible()

    page.get_by_role("link", name="Edit and run again").click()
    page.get_by_label("Arguments").fill("[20, 30]")
    press(page, "Submit")
    expect(page.get_by_role("alert")).to_contain_text("hidden secret")
    page.get_by_label("Meta").fill("")
    press(page, "Submit")
    expect(page.locator("pre", has_text="50")).to_be_visible()
    page.get_by_role("link", name="add", exact=True).click()
    expect(page.locator("figure").first).to_contain_text("2 succeeded")
    expect(page.locator("tr", has_text="Running")).to_contain_text("s")
    page.get_by_role("link", name="7 d").click()
    expect(page.locator("figure").first).to_contain_text("7 d ago")
    expect(page.locator("figure").first).to_contain_text("2 succeeded")


def test_a_durable_function_is_signalled_and_a_limit_is_raised(lab, page):
    lab.worker(app="lasting:app")
    order = lab.client.submit("order", args=["o"])
    until(lambda: order.status().waiting_for == "signal approval")
    page.goto(f"/jobs/show?id={order.id}")
    expect(page.get_by_label("Signal")).to_have_value("approval")
    page.get_by_label("Payload").fill("yes")
    press(page, "Send the signal")
    expect(page.get_by_role("alert")).to_contain_text("must be JSON")
    expect(page.get_by_label("Payload")).to_have_value("yes")
    page.get_by_label("Payload").fill('"yes"')
    press(page, "Send the signal")
    assert order.result(30)[1] == "yes"
    page.get_by_role("link", name="sum").click()
    expect(page.get_by_role("link", name=order.id)).to_be_visible()

    first, _ = [lab.client.submit("exclusive", args=[n], fair_key="acme") for n in range(2)]
    until(lambda: lab.started()[-1] in (0, 1))
    page.goto("/tenants")
    expect(page.locator("tbody tr")).to_contain_text(["acme"])
    page.goto("/tasks/show?name=exclusive")
    page.get_by_role("link", name="customer").click()
    expect(page.locator("tbody")).to_contain_text(first.id)
    page.get_by_label("Concurrency").fill("2")
    press(page, "Save")
    expect(page.locator("tbody .running")).to_have_count(2)
    press(page, "Reset")
    expect(page.get_by_label("Concurrency")).to_have_value("1")
    lab.open_gate("open")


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
    page.set_viewport_size({"width": 320, "height": 700})
    for place, link in [("/runs", MARKUP), ("/dead", "See an example"), ("/jobs", "fail.unless")]:
        page.goto(place)
        assert fits(page)
        page.get_by_role("link", name=link).first.click()
        expect(page.locator("h1")).to_contain_text(MARKUP)
        assert page.locator("main img, main b").count() == 0
        assert fits(page)
    expect(page.locator("dl").last).to_contain_text("URGENT")
    assert "s3cret" not in page.content()
    trace = page.get_by_role("link", name=parent.split("-")[1])
    expect(trace).to_have_attribute("href", f"http://j.test/{parent.split('-')[1]}")

    lab.client.submit(MARKUP, delay=600, fair_key=MARKUP).cancel()
    lab.client.submit(MARKUP, delay=600, fair_key=MARKUP, id="waits").status()
    lab.client.request("schedules.put", {"name": "s" * 70, "every": 600, "job": {"task": MARKUP}})
    (worker,) = lab.client.request("workers.list")["workers"]
    named = {"tasks": MARKUP, "workers": worker["name"], "limits": "api", "schedules": "s" * 70}
    places = [f"/{kind}/show?name={quote(name)}" for kind, name in named.items()]
    for place in [*EMPTY_PAGES, *places, f"/submit?like={quote(MARKUP)}"]:
        assert page.goto(place).ok, place
        assert (fits(page), page.locator("main img, main b").count()) == (True, 0), place
        assert "s3cret" not in page.content()
    page.goto("/jobs")
    page.get_by_label("Select all").check()
    expect(page.get_by_label("Select waits")).to_be_checked()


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
    for place, status in (("/jobs/show?id=nobody", 404), ("/runs?state=odd", 422)):
        assert page.goto(place).status == status
        assert "`$" not in page.get_by_role("alert").inner_text()
        page.get_by_role("link", name="To the whole list").click()
        expect(page.locator(".empty")).to_contain_text(" yet")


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
        for place in (
            "do/queues.pause",
            "do/jobs.signal",
            "do/limits.set",
            "submit",
            "confirm/dead.purge",
        ):
            assert page.request.post(f"/{place}", form={"name": "default"}).status == 403, place

        press(page, "Log out")
        log_in("full")
        page.get_by_role("navigation").get_by_text("Queues").click()
        foreign = {"form": {"name": "default"}, "headers": {"Origin": "http://other.test"}}
        assert page.request.post("/do/queues.pause", **foreign).status == 403
        press(page, "Pause")
        notice(page).to_contain_text("paused")

        page.goto("/confirm/dead.purge?next=//other.test&task=noop&ticket=t")
        page.get_by_role("link", name="Go back").click()
        expect(page.locator("h1")).to_have_text("Overview")


def test_the_demo_keeps_a_shop_busy_behind_the_dashboard(lab):
    demo = lab.start("demo", "--serve", http_port=0).says("Watch it at")
    root = re.search(r"Watch it at (\S+)", demo.output)[1]
    until(lambda: "photo.resize" in httpx.get(f"{root}/dead").text)
    until(lambda: "mail.send" in httpx.get(f"{root}/jobs?state=succeeded").text)
    until(lambda: "for signal approval" in httpx.get(f"{root}/jobs?task=order.review").text)
    assert demo.stop(signal.SIGINT) == 130
    assert "Traceback" not in demo.output
