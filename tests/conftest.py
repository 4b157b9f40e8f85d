import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from broker_sched import ConfigError
from broker_sched.cli.main import main
from broker_sched.local.broker import LocalBroker
from tests.support.lab import RABBITMQ, Lab, Workspace, missing
from tests.support.postgres import Postgres

settings.register_profile(
    "seeded",
    suppress_health_check=list(HealthCheck),
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
)
settings.load_profile("seeded")

GIVEN_URL = os.environ.get("BROKER_SCHED_URL")


def pytest_configure(config):
    """Parallel runners share one private broker: each start takes ten seconds."""
    if getattr(config.option, "numprocesses", 0) and not GIVEN_URL and not _docker_answers():
        config.add_cleanup((stack := contextlib.ExitStack()).close)
        broker = LocalBroker(Path(stack.enter_context(tempfile.TemporaryDirectory())), RABBITMQ)
        with contextlib.suppress(ConfigError):  # Each test then says why it has none.
            broker.start()
            stack.callback(broker.kill)
            os.environ["BROKER_SCHED_URL"] = broker.url


def pytest_collection_modifyitems(items):
    """The store's own tests, which start no process, always run on both stores."""
    for item in items:
        if "on_both" in item.fixturenames and "postgresql" in item.name:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("BROKER_SCHED_", "OTEL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def private_broker(tmp_path_factory):
    """Starts a RabbitMQ that a test may kill or reconfigure."""

    @contextlib.contextmanager
    def start(version=RABBITMQ, **options):
        broker = LocalBroker(tmp_path_factory.mktemp("broker"), version, **options)
        try:
            broker.start()
        except ConfigError as error:
            missing(str(error))
        try:
            yield broker
        finally:
            broker.kill()

    return start


@pytest.fixture(scope="session")
def broker_url(private_broker):
    if GIVEN_URL:
        yield GIVEN_URL
    elif _docker_answers():
        from testcontainers.core.container import DockerContainer
        from testcontainers.core.wait_strategies import LogMessageWaitStrategy

        container = DockerContainer(f"rabbitmq:{RABBITMQ}").with_exposed_ports(5672)
        with container.waiting_for(LogMessageWaitStrategy("Server startup complete")):
            address = f"{container.get_container_host_ip()}:{container.get_exposed_port(5672)}"
            yield f"amqp://guest:guest@{address}/%2F"
    else:
        with private_broker() as broker:
            yield broker.url


@pytest.fixture
def workspace(tmp_path):
    with Workspace(tmp_path) as workspace:
        yield workspace


@pytest.fixture
def lab(broker_url, tmp_path):
    with Lab(broker_url, tmp_path) as lab:
        yield lab


@pytest.fixture
def cli(lab):
    """In this process, which is quicker."""
    return lambda *args, env=(), **options: CliRunner().invoke(
        main, args, env=lab.env() | dict(env), **options
    )


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """A test that asks for it runs on both stores."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/jobs.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def on_both(lab, database_url):
    lab.settings["database_url"] = database_url
    return lab


@pytest.fixture
def on_postgres(lab, postgres):
    lab.settings["database_url"] = postgres.new_database()
    return lab


def _docker_answers():
    if not shutil.which("docker"):
        return False
    with contextlib.suppress(subprocess.TimeoutExpired):
        return subprocess.run(["docker", "info"], capture_output=True, timeout=10).returncode == 0
    return False
