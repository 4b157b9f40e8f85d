import contextlib
import uuid

import pytest

from broker_sched import ConfigError
from broker_sched.hooks import hookimpl
from broker_sched.testing import Capture


class AtOnce:
    def __init__(self, headers):
        self.headers = headers

    @hookimpl
    def wrap_publish(self, publish):
        publish.jobs[0].headers.update(self.headers)

    @hookimpl
    def request_headers(self):
        return self.headers


class OnEntering(AtOnce):
    @hookimpl
    @contextlib.contextmanager
    def wrap_publish(self, publish):
        yield super().wrap_publish(publish)


@pytest.mark.parametrize("kind", [AtOnce, OnEntering])
@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"id": uuid.UUID(int=1)}, "'id' is UUID, not text or a number"),
        ({"id": None}, "'id' is NoneType"),
        ({"id": "x" * 200_000}, "over the limit of 65,536 bytes"),
        ({"x" * 256: 1}, "name is text of up to 255 bytes"),
    ],
)
def test_a_header_that_cannot_travel_is_refused_by_name(workspace, kind, headers, cause):
    app = workspace.app(plugins=[kind(headers)])
    refused = f"plugin '{kind.__name__}' failed.*{cause}"
    with Capture() as capture:
        with pytest.raises(ConfigError, match=refused):
            app.submit({"task": "t"})
        with pytest.raises(ConfigError, match=refused):
            app.submit_run({"name": "w", "steps": {"a": {"task": "t"}}})
    assert capture.jobs == capture.runs == []


def test_no_job_gets_past_plugins_that_are_still_loading(workspace, monkeypatch):
    app = workspace.app()

    def as_a_signal_handler_would():
        with pytest.raises(ConfigError, match="still loading"):
            app.submit({"task": "inner"})
        return []

    monkeypatch.setattr("broker_sched.hooks.loading._installed", as_a_signal_handler_would)
    with Capture() as capture:
        app.submit({"task": "outer"})
    assert [job.task for job in capture.jobs] == ["outer"]
