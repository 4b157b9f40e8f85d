"""The services that tests may ask for, and the layers that decide which test may ask for which."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from broker_sched import ConfigError
from broker_sched.cli.main import main
from broker_sched.local.broker import LocalBroker
from tests.support.lab import QUEUE_TYPE, RABBITMQ, ROOT, Lab, Workspace, missing
from tests.support.namespaces import ReusedNamespace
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

# A shell's background job ignores Ctrl-C, and the programs under test would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

GIVEN_URL = os.environ.get("BROKER_SCHED_URL")

BROKER_FIXTURES = {"broker_url", "private_broker", "sched_url"}
DATABASE_FIXTURES = {"database_url", "postgres"}
# The layers without a broker, and the fixtures that their tests may not use, even indirectly.
FORBIDDEN_FIXTURES = {
    ROOT / "tests/unit": BROKER_FIXTURES | DATABASE_FIXTURES,
    ROOT / "tests/store": BROKER_FIXTURES,
}


def _forbidden_at(path):
    for layer, fixtures in FORBIDDEN_FIXTURES.items():
        if path.resolve().is_relative_to(layer.resolve()):
            return fixtures
    return set()


def pytest_configure(config):
    """Starts one private broker for all parallel runners, since each start takes seconds."""
    is_parallel = getattr(config.option, "numprocesses", 0)
    paths = [Path(arg.partition("::")[0]) for arg in config.args]
    needs_broker = not all(map(_forbidden_at, paths))
    if is_parallel and needs_broker and not GIVEN_URL and not _docker_answers():
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        broker = LocalBroker(Path(stack.enter_context(tempfile.TemporaryDirectory())), RABBITMQ)
        with contextlib.suppress(ConfigError):  # Each test then says why it has none.
            broker.start()
            stack.callback(broker.kill)
            os.environ["BROKER_SCHED_URL"] = broker.url


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if used := _forbidden_at(item.path).intersection(item.fixturenames):
        pytest.fail(f"a test in this layer may not use {', '.join(sorted(used))}", pytrace=False)
    if QUEUE_TYPE == "quorum" and item.get_closest_marker("strict_priorities"):
        pytest.skip("it needs ten strict priorities, which quorum queues lack")


@pytest.fixture(autouse=True)
def _no_private_broker_in_the_lower_layers(request, monkeypatch):
    """`app.running()` would start one without any fixture."""

    def refuse(_):
        pytest.fail("a test in this layer may not start a broker")

    if _forbidden_at(request.path):
        monkeypatch.setattr(LocalBroker, "start", refuse)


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


@pytest.fixture(scope="session")
def reused_namespace(broker_url):
    with ReusedNamespace(broker_url) as namespace:
        yield namespace


@pytest.fixture
def lab(broker_url, reused_namespace, tmp_path):
    with (
        reused_namespace.lent() as namespace,
        Lab(broker_url, tmp_path, namespace, removes_namespace=False) as lab,
    ):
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
