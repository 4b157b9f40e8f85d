"""A worker's `/healthz` and `/readyz`. The supervisor answers, so no job can delay them."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from broker_sched.model.errors import ConfigError

Check = Callable[[], str | None]
"""Returns what is wrong, if anything."""


@contextlib.contextmanager
def serving(address: tuple[str, int], *, live: Check, ready: Check) -> Iterator[str]:
    """Serves the probes on a thread, and yields their base URL."""
    checks = {"/healthz": live, "/readyz": ready}

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            if (check := checks.get(self.path.partition("?")[0])) is None:
                return self.send_error(404)
            problem = check()
            body = json.dumps({"status": problem or "ok"}).encode()
            self.send_response(503 if problem else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            return None

        def log_message(self, *_: object) -> None:
            pass

    try:
        server = ThreadingHTTPServer(address, Handler)
    except OSError as error:
        raise ConfigError(
            f"--probes: cannot listen on {address[0]}:{address[1]}: {error}"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"http://{address[0]}:{server.server_port}"
        finally:
            server.shutdown()
