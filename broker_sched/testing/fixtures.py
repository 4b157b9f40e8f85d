"""The pytest plugin. Pytest imports it at every start, so it imports little."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

_GIVEN_URL = os.environ.get("BROKER_SCHED_URL")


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
