"""The pytest plugin. Pytest imports it at every start, so it imports little."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from broker_sched.app import App
    from broker_sched.testing.capturing import Capture

_GIVEN_URL = os.environ.get("BROKER_SCHED_URL")
_GRACE = 5


@pytest.fixture
def sched_capture() -> Iterator["Capture"]:
    """What the test submits is kept here, and reaches no broker."""
    from broker_sched.testing.capturing import Capture

    with Capture() as capture:
        yield capture


@pytest.fixture(scope="session")
def sched_url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """A real RabbitMQ: the one in `BROKER_SCHED_URL`, else a private one."""
    from broker_sched.local.broker import LocalBroker

    if _GIVEN_URL:
        yield _GIVEN_URL
        return
    broker = LocalBroker(tmp_path_factory.mktemp("broker"))
    broker.start()
    try:
        yield broker.url
    finally:
        broker.kill()


@pytest.fixture
def sched_settings(sched_url: str, tmp_path: Path) -> Iterator[dict[str, Any]]:
    """Arguments for `App` or `Client`: a namespace and a database for this test alone."""
    from broker_sched.local.scratch import new_namespace, remove_namespace

    namespace = new_namespace("test")
    yield {
        "url": sched_url,
        "namespace": namespace,
        "database_url": f"sqlite:///{tmp_path / 'broker-sched.db'}",
        "http_port": "off",
    }
    remove_namespace(sched_url, namespace, ["default"])


@pytest.fixture
def sched_start(
    sched_settings: dict[str, Any], monkeypatch: pytest.MonkeyPatch
) -> Iterator[Callable[..., "App"]]:
    """`sched_start(app)` runs a worker and a server in this test's namespace until its end."""
    from broker_sched.local.scratch import remove_namespace

    # For child processes, and for clients that the code under test makes.
    for name, value in sched_settings.items():
        monkeypatch.setenv(f"BROKER_SCHED_{name.upper()}", value)

    def start(app: "App", *, concurrency: int = 8, **settings: Any) -> "App":
        monkeypatch.setattr(app, "_given", app._given | sched_settings | settings)
        monkeypatch.setattr(app, "_made", {})
        monkeypatch.setattr(app._registry, "is_under_test", True)
        queues.append(app._queues)
        return running.enter_context(app.running(concurrency=concurrency, grace=_GRACE))

    queues: list[set[str]] = []
    with contextlib.ExitStack() as running:
        yield start
    if others := set().union(*queues) - {"default"}:
        remove_namespace(sched_settings["url"], sched_settings["namespace"], others)
