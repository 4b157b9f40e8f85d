"""compose.yaml and deploy/, with our services as plain processes. Only the addresses change."""

import json
import os
import re
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest
from ruamel.yaml import YAML

from broker_sched.amqp.topology import Names
from broker_sched.local.install import installed
from tests.support.lab import COMMAND, ROOT, Process, missing, until
from tests.support.otlp import Collector
from tests.support.ports import free_port


@pytest.fixture
def compose(lab):
    try:
        prefix = installed("Compose", "docker-compose", "5")
    except Exception as error:
        missing(f"docker-compose cannot be installed: {error}")
    assert lab.run("make", "-f", ROOT / "Makefile", ".env").returncode == 0
    program = next(path for path in prefix.rglob("docker-compose") if path.is_file())
    files = ["--file", ROOT / "compose.yaml", "--env-file", lab.folder / ".env"]
    checked = lab.run(program, *files, "config", "--format", "json")
    assert (checked.returncode, checked.stderr) == (0, "")
    return json.loads(checked.stdout)["services"]


class Host:
    """Stands for the container network."""

    def __init__(self, lab, changes):
        self.lab = lab
        self.changes = {r"\b8081\b": str(free_port()), r"\b8082\b": str(free_port())}
        self.changes |= {r"0\.0\.0\.0": "127.0.0.1"} | changes

    def here(self, text):
        return re.sub(
            "|".join(f"({pattern})" for pattern in self.changes),
            lambda match: list(self.changes.values())[match.lastindex - 1],
            str(text),
        )

    def start(self, args, variables):
        env = os.environ | {name: self.here(value) for name, value in variables.items()}
        env |= {"BROKER_SCHED_NAMESPACE": self.lab.namespace, "PYTHONDONTWRITEBYTECODE": "1"}
        log = self.lab.folder / f"{args[0]}.log"
        process = Process.spawn([*COMMAND, *map(self.here, args)], ROOT / "workers", env, log)
        self.lab.callback(process.close)
        return process

    def run_a_job(self, token):
        api, headers = (
            self.here("http://127.0.0.1:8081/api/v1"),
            {"Authorization": f"Bearer {token}"},
        )
        job = {"task": "report.checksum", "args": [1], "id": "one"}
        assert httpx.post(f"{api}/jobs", json=job).status_code == 401
        httpx.post(f"{api}/jobs", json=job, headers=headers, timeout=30).raise_for_status()
        answer = httpx.get(f"{api}/jobs/one?wait=60", headers=headers, timeout=70)
        assert answer.json()["state"] == "succeeded"


def test_the_services_of_compose_run_a_traced_job(lab, compose, postgres):
    assert all("healthcheck" in service for service in compose.values())
    assert {p["host_ip"] for s in compose.values() for p in s.get("ports", ())} == {"127.0.0.1"}
    assert "ports" not in compose["worker"]  # Or it could not be scaled.
    server = compose["server"]["environment"]
    broker, database = compose["rabbitmq"]["environment"], compose["postgres"]["environment"]
    assert urlsplit(server["BROKER_SCHED_URL"]).password == broker["RABBITMQ_DEFAULT_PASS"]
    assert urlsplit(server["BROKER_SCHED_DATABASE_URL"]).password == database["POSTGRES_PASSWORD"]

    collector = lab.enter_context(Collector())
    host = Host(
        lab,
        {
            r"amqp://\w+:\w+@rabbitmq:5672/": lab.url,
            r"postgresql://\w+:\w+@postgres:5432/sched": postgres.new_database(),
            "http://jaeger:4318": collector.url,
        },
    )
    ours = [compose["server"], compose["worker"]]
    checks = [[sys.executable, *map(host.here, s["healthcheck"]["test"][2:])] for s in ours]
    assert all(subprocess.run(check, capture_output=True).returncode for check in checks)
    processes = [host.start(service["command"], service["environment"]) for service in ours]
    until(lambda: not any(subprocess.run(c, capture_output=True).returncode for c in checks), 90)
    host.run_a_job(server["BROKER_SCHED_API_TOKEN"])
    assert [process.stop() for process in processes] == [0, 0]
    assert any(span.name.startswith("process") for span in collector.spans)


def test_the_containers_of_the_manifests_answer_their_probes_and_run_a_job(lab, postgres):
    def read(name):
        return list(YAML(typ="safe").load_all(ROOT / "deploy" / name))

    (kustomization,) = read("kustomization.yaml")
    found = [item for name in kustomization["resources"] for item in read(name)]
    shared = dict(line.split("=") for line in kustomization["configMapGenerator"][0]["literals"])
    secret = {"url": lab.url, "database-url": postgres.new_database(), "api-token": "token"}
    host = Host(lab, {})

    def value(variable):
        return variable.get("value") or secret[variable["valueFrom"]["secretKeyRef"]["key"]]

    pods = [item["spec"]["template"]["spec"] for item in found if item["kind"] == "Deployment"]
    for (container,) in (pod["containers"] for pod in pods):
        variables = shared | {each["name"]: value(each) for each in container["env"]}
        host.start(container["args"], variables).says("is ready")
        for probe in ("livenessProbe", "readinessProbe"):
            place = f"{container['ports'][0]['containerPort']}{container[probe]['httpGet']['path']}"
            until(lambda place=place: httpx.get(host.here(f"http://127.0.0.1:{place}")).is_success)
    host.run_a_job("token")

    args = pods[1]["containers"][0]["args"]
    assert int(args[args.index("--grace") + 1]) + 20 < pods[1]["terminationGracePeriodSeconds"]
    (scaler,) = (item for item in found if item["kind"] == "ScaledObject")
    (worker,) = until(
        lambda: lab.new_client(queue_type="quorum").request("workers.list")["workers"]
    )
    scaled = {trigger["metadata"]["queueName"] for trigger in scaler["spec"]["triggers"]}
    assert scaled == set(map(Names("sched").queue, worker["queues"]))
