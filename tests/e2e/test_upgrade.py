"""Today's server takes over from a past release's, beside that release's workers and clients."""

import collections
import json
import shutil
import subprocess
import sys
import time

import pytest

from tests.support.lab import COMMAND, ROOT, Process, missing, until

RELEASES = {"0.1": "86399bc"}
APP = "before_upgrade:app"

RESULTS = {
    "succeeded": 2,
    "plain": "plain",
    "retrying": "retried",
    "dead": "mended",
    "timed": "timed",
    "keyed": "keyed",
    "duplicate": "keyed",
    "late-duplicate": "keyed",
    "holds-permit": "holds-permit",
    "needs-permit": "needs-permit",
    "paused": "paused",
    "unrecorded": "unrecorded",
    "unadmitted": "unadmitted",
    "new": "new",
}


@pytest.fixture(scope="module", params=RELEASES)
def old_source(request, tmp_path_factory):
    """A folder with the release's package and its sample app, from git history."""
    if not shutil.which("git"):
        missing("the upgrade test needs git")
    commit = RELEASES[request.param]
    command = ["git", "archive", commit, "broker_sched", "tests/apps/sample.py"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing(
            f"release {request.param} (commit {commit}) is not in this checkout's history; "
            f"a shallow clone needs `git fetch --unshallow`. {archive.stderr.decode()}"
        )
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    shutil.copy(folder / "tests/apps/sample.py", folder)
    shutil.copy(ROOT / "tests/apps/before_upgrade.py", folder)
    return folder


class OldRelease:
    """Runs a release's programs in a lab. Each notes in the ledger which package it imported."""

    def __init__(self, lab, source):
        self._lab = lab
        self._package = str(source / "broker_sched")
        # Coverage would count the old package's lines as today's.
        self._env = {name: value for name, value in lab.env().items() if "COVERAGE" not in name}
        self._env["PYTHONPATH"] = str(source)
        del self._env["PYTHONDONTWRITEBYTECODE"]

    def setup(self, queue):
        setup = self._start(*COMMAND, "setup", APP, "--queue", queue)
        assert setup.popen.wait(60) == 0, setup.output
        self._assert_is_old(setup.popen.pid)

    def server(self):
        server = self._start(*COMMAND, "server", APP).says("server is ready")
        self._assert_is_old(server.popen.pid)
        return server

    def worker(self, queues):
        worker = self._start(*COMMAND, "worker", APP, "--queue", queues).says("is ready")
        self._assert_is_old(*worker.descendants())
        return worker

    def client(self, stage, *args):
        client = self._start(sys.executable, "-m", "before_upgrade", stage, *args)
        assert client.popen.wait(120) == 0, client.output
        self._assert_is_old(client.popen.pid)
        return json.loads(client.output.splitlines()[-1])

    def _start(self, *command):
        process = Process.spawn(list(command), self._lab.folder, self._env, self._lab.new_log())
        self._lab.callback(process.close)
        return process

    def _assert_is_old(self, pid):
        imported = {entry["label"] for entry in self._lab.ledger("source") if entry["pid"] == pid}
        assert imported == {self._package}


def states(lab, *ids):
    return {job_id: lab.client.job(job_id).status().state for job_id in ids}


def ticks(lab):
    return [label for label in lab.started() if isinstance(label, float)]


def test_a_new_server_finishes_what_an_old_one_left(on_both, old_source):
    lab = on_both
    old = OldRelease(lab, old_source)
    lab.open_gate("early")
    old.setup("mail")
    old_server = old.server()
    old_worker = old.worker("default,later")

    old.client("with_the_old_server")
    left = {
        "plain": "queued",
        "retrying": "retrying",
        "dead": "failed",
        "timed": "scheduled",
        "duplicate": "scheduled",
        "holds-permit": "running",
        "needs-permit": "waiting",
        "cancelled-timed": "cancelled",
        "cancelled-queued": "cancelled",
    }
    until(lambda: states(lab, *left) == left)
    assert lab.cli("jobs", "cancel", "--task", "none", "--yes").stdout == "Cancelled 0 jobs.\n"
    half_done = {"succeeded": 1, "running": 1, "waiting": 1}
    until(lambda: lab.client.get_run("run").status().steps[1].items == half_done)
    until(lambda: ticks(lab))
    old_worker.says("paused queues: later")
    assert old_server.stop() == 0

    old.client("with_no_server")
    until(lambda: "unrecorded" in lab.started() and lab.depth(lab.names.dead) == 1)
    until(lambda: lab.depth(lab.names.retry(3)) == 1)
    assert lab.depth(lab.names.tracker) > 5  # Five jobs, and the worker's events.

    new_server = lab.server()
    upgraded_at = time.time()
    assert lab.ended("unrecorded-dead")["error"]["type"] == "SystemExit"
    assert lab.ended("unadmitted")["state"] == "succeeded"
    until(lambda: max(ticks(lab)) > upgraded_at)
    until(lambda: states(lab, *left) == left)
    assert not {"paused", "needs-permit", "keyed", "timed"} & set(lab.started())

    lab.open_gate("open")
    old.worker("mail")
    seen_by_old_client = old.client("with_the_new_server", *RESULTS)
    assert seen_by_old_client == RESULTS | {"run": ["item"] * 3}
    assert {job_id: lab.client.job(job_id).result(30) for job_id in RESULTS} == RESULTS

    until(lambda: lab.depth(lab.names.queue("mail")) == 0)
    assert set(states(lab, "cancelled-timed", "cancelled-queued").values()) == {"cancelled"}
    starts = collections.Counter(lab.started())
    assert starts["cancelled"] == 0
    # The fan-out has three items, and the dead letter was replayed.
    assert {label: n for label, n in starts.items() if n > 1} == {"item": 3, "open": 2}
    assert lab.depth(lab.names.aside) == 0
    assert "Traceback" not in new_server.output


def test_flow_control_beside_an_old_worker(lab, old_source):
    old = OldRelease(lab, old_source)
    old_server = old.server()
    lab.publish({"task": "noop", "id": "stored", "delay": 600, "meta": {"tenant": 17}})
    until(lambda: states(lab, "stored") == {"stored": "scheduled"})
    assert old_server.stop() == 0
    lab.server()
    old_worker = old.worker("default")
    found = lab.client.request("jobs.list", {"meta": {"tenant": "17"}})["jobs"]
    assert [job["id"] for job in found] == ["stored"]

    burst = ({"task": "add", "args": [n, 0], "key": "k", "debounce": 0.2} for n in range(5))
    assert lab.client.submit_many(burst)[-1].result(30) == 4
    for number in range(2):
        job = lab.client.submit("add", args=[number, 0], key="u", unique="unfinished")
        assert job.result(30) == number
    for task, args in (("fail", ["a", 1]), ("rated", ["a", 1])):
        fair = lab.client.submit_many([{"task": task, "args": args, "fair_key": "a"}] * 3)
        assert [job.result(30) for job in fair] == [2] * 3
    durable = lab.client.submit("order", args=["a", 0])
    until(lambda: durable.status().reason == "unknown_task")
    lab.worker(app="lasting:app")
    until(lambda: len(lab.client.request("workers.list")["workers"]) == 2)
    run = lab.client.request("jobs.broadcast", {"task": "add", "args": [1, 2]})
    assert list(lab.client.get_run(run["id"]).result(30).values()) == [3]
    old_worker.stop()
    assert durable.result(60) == "a refund"
