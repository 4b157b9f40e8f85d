"""An HTTP server on loopback that records requests, and answers as a test tells it to."""

import http.server
import threading
from typing import NamedTuple


class Received(NamedTuple):
    method: str
    path: str
    headers: object
    body: bytes
    port: int


class Httpd:
    def __init__(self, answer=lambda request: (200, {}, b"")):
        self.requests = []
        outer = self

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def serve(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                request = Received(
                    self.command, self.path, self.headers, body, self.client_address[1]
                )
                outer.requests.append(request)
                if (answered := answer(request)) is None:
                    self.close_connection = True
                    return
                status, headers, body = answered
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_POST = do_PUT = do_DELETE = serve

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
