"""A real Jaeger on loopback. conda-forge's is from before OTLP, so it takes Zipkin's JSON."""

import os
import subprocess

import httpx

from broker_sched.local.broker import free_ports
from broker_sched.local.install import installed
from tests.support.lab import missing, until

_LISTENERS = [
    "query.http-server.host-port",
    "collector.zipkin.host-port",
    "admin.http.host-port",
    "query.grpc-server.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
]


class Jaeger:
    def __enter__(self):
        try:
            program = installed("Jaeger", "jaeger-all-in-one", "1.31") / "bin/jaeger-all-in-one"
        except Exception as error:  # rattler's exceptions have no common base.
            missing(f"Jaeger could not be downloaded from conda-forge: {error}")
        places = [f"127.0.0.1:{port}" for port in free_ports(*[0] * len(_LISTENERS))]
        flags = [f"--{flag}={place}" for flag, place in zip(_LISTENERS, places, strict=True)]
        self.url, zipkin, self._admin = (f"http://{place}" for place in places[:3])
        self.variables = {
            "OTEL_TRACES_EXPORTER": "zipkin_json",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": f"{zipkin}/api/v2/spans",
        }
        env = os.environ | {"JAEGER_DISABLED": "true"}  # It would send spans of its own.
        self._process = subprocess.Popen([program, "--log-level=error", *flags], env=env)
        try:
            until(self._is_ready)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def spans(self, trace_id):
        """Each with its `service`, and its `tags` as a dict."""
        found = httpx.get(f"{self.url}/api/traces/{trace_id}").json()["data"]
        return [
            span
            | {"service": trace["processes"][span["processID"]]["serviceName"]}
            | {"tags": {tag["key"]: tag["value"] for tag in span["tags"]}}
            for trace in found or ()
            for span in trace["spans"]
        ]

    def _is_ready(self):
        assert self._process.poll() is None, "Jaeger ended"
        try:
            return httpx.get(self._admin).is_success
        except httpx.TransportError:
            return False
