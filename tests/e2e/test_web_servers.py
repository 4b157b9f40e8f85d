"""Submitting from a Django site under real web servers."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.lab import Process, until
from tests.support.ports import free_port

GUNICORN = "gunicorn website:wsgi --workers 2 --no-control-socket --bind 127.0.0.1:{port}"
SERVERS = {
    "sync": (f"{GUNICORN} --max-requests 10", ["blocking"]),
    "sync, preloaded": (f"{GUNICORN} --preload --max-requests 10", ["blocking"]),
    "gthread, preloaded": (f"{GUNICORN} --preload --threads 4", ["blocking", "awaiting"]),
    "gevent": (f"{GUNICORN} -k gevent", ["blocking"]),
    "gevent, patched and preloaded": (f"{GUNICORN} -k gevent --preload -c patch.py", ["blocking"]),
    # Django's own connections do not bear a patch that comes after the import.
    "gevent, preloaded and patched": (f"{GUNICORN} -k gevent --preload", ["plain"]),
    "uvicorn": ("uvicorn website:asgi --workers 2 --port {port}", ["blocking", "awaiting"]),
}


@pytest.mark.parametrize(("command", "views"), SERVERS.values(), ids=SERVERS)
def test_requests_query_submit_and_wait_and_the_server_stops_cleanly(lab, command, views):
    (lab.folder / "patch.py").write_text("from gevent import monkey\nmonkey.patch_all()\n")
    lab.fleet()
    port = free_port()
    arguments = [sys.executable, "-m", *command.format(port=port).split()]
    web = Process.spawn(arguments, lab.folder, lab.env(), lab.new_log())
    lab.callback(web.close)

    def get(path):
        with contextlib.suppress(httpx.ConnectError):
            return httpx.get(f"http://127.0.0.1:{port}/{path}", timeout=60, trust_env=False).json()

    until(lambda: get("plain/1"), 60)
    with ThreadPoolExecutor(8) as visitors:
        answers = list(visitors.map(get, [f"{views[n % len(views)]}/{n}" for n in range(40)]))
    assert answers == [{"sum": n + 1} for n in range(40)]
    assert web.stop() == 0
    assert "Traceback" not in web.output
