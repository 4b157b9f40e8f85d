import email.utils
import json
import threading
import time

import httpx
import pytest

from broker_sched.builtin.http.calls import _allows, _retry_after
from tests.support.httpd import Httpd

SECRET = "s3cr3t/t0ken"


def call(lab, url, max_retries=None, timeout=None, **kwargs):
    kwargs["url"] = url
    return lab.client.submit(
        "http.request", kwargs=kwargs, max_retries=max_retries, timeout=timeout
    )


@pytest.fixture
def bare(lab):
    """A worker with no app."""
    lab.start("server")
    return lab.start("worker", http_allow_hosts="example.org, 127.0.0.1", log_level="debug")


def test_calls_carry_what_the_job_says_over_one_connection(lab, bare):
    answers = {"/small": b"fine", "/large": b"x" * 2**20}
    site = lab.enter_context(Httpd(lambda r: (201, {"Set-Cookie": "a=b"}, answers[r.path])))
    job = call(
        lab,
        f"{site.url}/small",
        method=" put",
        headers={"X-N": 1},
        bearer_token="t\n",
        payload={"é": 1},
    )
    assert job.result(30) == {"status": 201, "body": "fine", "truncated": False}
    large = call(lab, f"{site.url}/large").result(30)
    assert (len(large["body"]), large["truncated"]) == (65_536, True)
    first, second = site.requests
    assert (first.method, json.loads(first.body), second.method) == ("PUT", {"é": 1}, "GET")
    sent = [
        first.headers[name] for name in ("Authorization", "Idempotency-Key", "X-N", "Content-Type")
    ]
    assert sent == ["Bearer t", job.id, "1", "application/json"]
    assert (second.headers["Cookie"], second.port) == (None, first.port)


def test_which_answers_are_retried(lab, bare):
    never = threading.Event()
    lab.callback(never.set)

    def answer(request):
        if request.path in ("/drop", "/hang"):
            return never.wait() and None if request.path == "/hang" else None
        extra = {"/429": {"Retry-After": "2"}, "/302": {"Location": "/200"}}
        return int(request.path[1:]), extra.get(request.path, {}), b""

    site = lab.enter_context(Httpd(answer))
    paths = ["408", "429", "500", "503", "drop", "hang", "400", "404", "302"]
    jobs = {p: call(lab, f"{site.url}/{p}", 1, 1 if p == "hang" else None) for p in paths}
    ended = {path: lab.ended(job) for path, job in jobs.items()}
    assert [status["attempt"] for status in ended.values()] == [2] * 6 + [1] * 3
    assert ended["hang"]["reason"] == "timeout"
    assert ended["404"]["error"]["message"] == "127.0.0.1 answered 404 Not Found"
    assert "/200" not in [request.path for request in site.requests]
    first, second = jobs["429"].status().attempts
    assert (second.started_at - first.finished_at).total_seconds() >= 2


def test_no_secret_shows_even_if_the_site_echoes_it(lab, bare):
    def echo(request):
        return int(request.path[1:4]), {}, f"{request.path} {request.headers}".encode()

    site = lab.enter_context(Httpd(echo))
    with_login = site.url.replace("//", "//user:s3cr3t@")
    jobs = [
        call(lab, f"{url}/{status}{query}", 0, **more)
        for status in (200, 401, 500)
        for url, query, more in [
            (site.url, "", {"bearer_token": SECRET}),
            (site.url, "", {"headers": {"authorization": f"Token {SECRET}", "X-Api-Key": SECRET}}),
            (site.url, f"?a=1&access_token={SECRET}", {}),
            (with_login, "", {}),
            (with_login.replace("user", "me@example.org"), f"?auth[token]={SECRET}", {}),
            (site.url, "", {"headers": {"Cookie": f"session={SECRET}; theme=dark"}}),
        ]
    ]
    jobs.append(call(lab, site.url, bearer_token=f"a\r\nX: {SECRET}"))
    jobs.append(call(lab, site.url, headers=[["Authorization", f"Bearer {SECRET}"]]))
    shown = json.dumps([lab.ended(job) for job in jobs]) + bare.output
    assert len(site.requests) == 18
    assert "Authorization: ***" in shown
    assert "s3cr3t" not in shown
    assert "dXNlcjpzM2NyM3Q" not in shown


def test_an_answer_is_kept_despite_a_short_token_and_an_odd_charset(lab, bare):
    headers = {"Content-Type": "application/json; charset=base64"}
    site = lab.enter_context(Httpd(lambda _: (200, headers, b'{"total": 120}')))
    assert call(lab, f"{site.url}/?page_token=2").result(30)["body"] == '{"total": 120}'


def test_no_host_is_allowed_by_default(lab):
    site = lab.enter_context(Httpd())
    lab.fleet()
    refused, malformed = lab.ended(call(lab, site.url)), lab.ended(call(lab, "file:///a"))
    assert "BROKER_SCHED_HTTP_ALLOW_HOSTS" in refused["error"]["message"]
    assert (refused["attempt"], malformed["reason"], site.requests) == (1, "not_retryable", [])


@pytest.mark.parametrize(
    ("entry", "url", "is_allowed"),
    [
        ("*", "https://a.example", True),
        ("a.example", "https://A.example./x", True),
        ("a.example", "https://a.example@b.example", False),
        ("a.example", "https://a.example.b.example", False),
        ("*.a.example", "https://x.a.example", True),
        ("*.a.example", "https://xa.example", False),
        ("a.example:443", "https://a.example", True),
        ("a.example:443", "http://a.example", False),
        ("https://a.example/", "http://a.example", False),
        ("[::1]", "http://[::1]:8", True),
        ("::1", "http://[::1]:8", True),
        ("bücher.example", "http://xn--bcher-kva.example", True),
    ],
)
def test_the_list_of_hosts(entry, url, is_allowed):
    assert _allows(entry, httpx.URL(url)) is is_allowed


def test_retry_after_is_seconds_or_a_date():
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    assert _retry_after(date) == pytest.approx(100, abs=30)
    assert [_retry_after(text) for text in (" 7", "soon", "-1", "nan", "")] == [7] + [None] * 4
