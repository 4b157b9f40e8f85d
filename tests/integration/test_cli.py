import json
from urllib.parse import urlsplit

import pytest

from tests.support.lab import until
from tests.support.proxy import refusing_url


def test_submit_and_inspect(lab, cli):
    lab.fleet()
    done = cli("submit", "echo", "1", "a b", '"2"', "[1]", "-k", "to=a=b", "--id", "j1", "--wait")
    assert (done.exit_code, json.loads(done.stdout)) == (0, [[1, "a b", "2", [1]], {"to": "a=b"}])
    assert "succeeded" in cli("jobs", "show", "j1").stdout
    assert json.loads(cli("jobs", "show", "j1", "--json").stdout)["task"] == "echo"
    job_id = cli("submit", "noop", "--priority", "HIGH").stdout.strip()
    assert lab.ended(job_id)["priority"] == 7
    listed = cli("jobs", "list", "--state", "Succeeded", "--since", "5m", "--limit", "1")
    assert (listed.stdout.splitlines()[1].split()[0], "more than 1" in listed.stderr) == (
        job_id,
        True,
    )
    assert cli("jobs", "list", "--until", "2020-01-01 00:00z").stdout == "No jobs match.\n"
    assert "no job 'nobody'" in cli("jobs", "show", "nobody").stderr


def test_submit_a_file_that_fails(lab, cli):
    lab.fleet()
    job = b'\xef\xbb\xbf{"task": "fail",\r\n "args": ["\\u001b[2J[bold]"], "max_retries": 5}\r\n'
    done = cli("submit", "--file", "-", "--max-retries", "0", "--wait", "--json", input=job)
    status = json.loads(done.stdout)
    assert (done.exit_code, status["state"], status["attempt"]) == (1, "failed", 1)
    for shown in (done, cli("jobs", "show", status["id"]), cli("dead", "list")):
        assert "ValueError: attempt 1 of \\x1b[2J[bold]" in shown.output
        assert "\x1b" not in shown.output


def test_dead_letters_by_id_and_by_filter(lab, cli):
    lab.fleet()
    for name in "abc":
        lab.ended(lab.client.submit("fail.unless", args=["mended"], id=name))
    lab.ended(lab.client.submit("add", id="d"))
    largest = cli("dead", "groups").stdout.splitlines()[1]
    assert largest.split()[:3] == ["3", "fail.unless", "KeyError"]
    listed = json.loads(cli("dead", "list", "--error-type", "KeyError", "--json").stdout)
    assert [job["id"] for job in listed] == ["c", "b", "a"]
    lab.open_gate("mended")
    assert cli("dead", "replay", "a").stdout == "Replayed 1 dead letter.\n"
    assert "matched no dead letter" in cli("dead", "purge", "a").stderr
    assert "give ids" in cli("dead", "purge").stderr
    assert "would purge 3 dead letters: add --yes" in cli("dead", "purge", "--all").stderr
    assert cli("dead", "purge", "--reason", "Invalid_Arguments", "-y").exit_code == 0
    replayed = cli("dead", "replay", "--task", "fail.unless", "--yes", "--json")
    assert json.loads(replayed.stdout) == {"count": 2}
    assert [lab.ended(name)["result"] for name in "abc"] == ["mended"] * 3
    assert "attempt 1 of replay 1: succeeded" in cli("jobs", "show", "a").stdout
    assert cli("dead", "list").stdout == "No dead letters.\n"


def test_a_bulk_cancel_says_that_a_job_is_running(lab, cli):
    lab.fleet()
    job = lab.client.submit("exclusive", args=["held"])
    until(lambda: job.status().state == "running")
    assert "Running, and told to stop: 1." in cli("jobs", "cancel", "--all", "--yes").stderr
    lab.open_gate("open")


def test_bulk_commands_take_the_ids_of_duplicates(lab, cli):
    lab.server()
    ids = [cli("submit", "noop", "--key", key, "--debounce", "1h").stdout.strip() for key in "ppqq"]
    assert cli("jobs", "cancel", ids[1], ids[3]).stdout == "Cancelled 2 jobs.\n"
    listed = lab.client.request("jobs.list", {"ids": [ids[1]]})["jobs"]
    assert [(job["id"], job["state"]) for job in listed] == [(ids[0], "cancelled")]


def test_setup_lets_others_publish_first(lab):
    assert "default, other" in lab.cli("setup", "sample:app", "--queue", "other").stdout
    lab.publish({"task": "noop"}, "other")
    assert (lab.depth(lab.names.queue("other")), lab.depth(lab.names.tracker)) == (1, 1)


@pytest.mark.parametrize(
    "command",
    [
        ["worker", "sample:app"],
        ["server"],
        ["setup"],
        ["submit", "a"],
    ],
)
def test_a_wrong_broker_is_named_and_its_password_is_not(lab, command):
    parts = urlsplit(lab.url)
    wrong = parts._replace(netloc=f"{parts.username}:hunter2@{parts.netloc.rpartition('@')[2]}")
    with refusing_url() as nobody:
        for url, cause in [
            (wrong.geturl(), "refused the login"),
            (nobody, "cannot reach the broker"),
            ("amqp://user:hunter2/x@127.0.0.1/", "percent-encode"),
            (None, "no broker"),
        ]:
            done = lab.cli(
                *command, url=url, connect_timeout=1, submit_timeout=1, log_level="debug"
            )
            assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
            assert "hunter2" not in done.stderr
            assert "Traceback" not in done.stderr


def test_a_queue_with_other_arguments_keeps_its_messages(lab):
    queue = lab.names.queue("default")
    lab.channel.queue_declare(queue, durable=True)
    lab.channel.basic_publish("", queue, b"mine")
    done = lab.cli("worker", "sample:app")
    assert (done.returncode, queue in done.stderr, lab.depth(queue)) == (1, True, 1)


WORKFLOW = """\ufeffname: sums
params: {start: 1}
steps:
  no: {task: add, args: [{$param: start}, 1]}
  'a "b"': {task: invert, for_each: [1, 2], after: no}
  last: {task: invert, args: [{$result: no}, mended]}
"""


def test_runs(lab, cli):
    lab.fleet()
    (lab.folder / "flow.yml").write_text(WORKFLOW, newline="\r\n")
    done = cli("runs", "submit", "flow.yml", "--wait", "--json")
    assert (done.exit_code, json.loads(done.stdout)["steps"][2]["result"]) == (0, 0.5)
    done = cli("runs", "submit", "flow.yml", "--param", "start=-1", "--id", "r", "--wait")
    assert (done.exit_code, "ZeroDivisionError" in done.stdout) == (1, True)
    assert cli("runs", "list", "--state", "failed").stdout.splitlines()[1].startswith("r ")
    chart = cli("runs", "show", "r", "--mermaid").stdout
    assert ('s1["a #34;b#34; x2"]:::succeeded' in chart, "s0 --> s2" in chart) == (True, True)
    lab.open_gate("mended")
    assert cli("runs", "resume", "r", "--wait").exit_code == 0
    assert '"mended"' in cli("runs", "show", "r").stdout
    assert cli("runs", "cancel", "r").exit_code == 1


def test_timed_jobs_and_queues(lab, cli):
    lab.server()
    job_id = cli("submit", "noop", "--delay", "30m", "--key", "k").stdout.strip()
    assert "2900-0" in cli("jobs", "move", job_id, "--run-at", "2900-06-01 09:00z").stdout
    assert "runs at 2900" in cli("jobs", "list", "--state", "scheduled").stdout
    assert "1 scheduled" in cli("queues", "list").stdout
    assert cli("jobs", "cancel", "--task", "noop", "--key", "k").stdout.startswith("cancelled")
    assert cli("jobs", "retry", "--task", "noop", "--yes").stdout == "Retried 0 jobs.\n"
    assert cli("jobs", "retry", job_id).stdout == "Retried 1 job.\n"
    assert "would cancel 1 job: add --yes" in cli("jobs", "cancel", "--state", "scheduled").stderr
    assert cli("jobs", "cancel", "--all", "--yes").stdout == "Cancelled 1 job.\n"
    assert cli("jobs", "cancel", job_id).exit_code == 1
    assert "cancelled" in cli("jobs", "stats", "--window", "5m").stdout
    assert "misspelt" in cli("queues", "pause", "defualt").stdout
    assert "paused" in cli("queues", "pause", "default").stdout
    assert not json.loads(cli("queues", "resume", "default", "--json").stdout)["paused"]


def test_waiting_says_what_for(lab):
    lab.server()
    waiting = lab.start("submit", "add", 1, 2, "--wait").says("no worker has taken it")
    lab.worker()
    assert (waiting.popen.wait(30), waiting.output.splitlines()[-1]) == (0, "3")


def test_schedules(lab, cli):
    lab.fleet()
    made = cli(
        "schedules",
        "create",
        "s",
        "add",
        "1",
        "-k",
        "b=2",
        "--cron",
        "@yearly",
        "--tz",
        "asia/tokyo",
    )
    assert "@yearly Asia/Tokyo" in made.stdout
    assert lab.client.job(cli("schedules", "trigger", "s").stdout.strip()).result(30) == 3
    assert "every 86400 s" in cli("schedules", "edit", "s", "--every", "1d").stdout
    assert "paused" in cli("schedules", "pause", "s").stdout
    assert len(cli("schedules", "backfill", "s", "--since", "3d").stdout.split()) in (2, 3)
    assert json.loads(cli("schedules", "resume", "s", "--json").stdout)["next_at"]
    (lab.folder / "s.yaml").write_text(
        "name: t\nafter_each: 600\nworkflow: {name: w, steps: {a: {task: noop}}}"
    )
    assert cli("schedules", "create", "--file", "s.yaml").exit_code == 0
    assert [line.split()[-1] for line in cli("schedules", "list").stdout.splitlines()] == [
        "starts",
        "add",
        "w",
    ]
    cli("schedules", "remove", "s")
    assert "no schedule 's'" in cli("schedules", "show", "s").stderr


def test_flow_control(lab, cli):
    lab.fleet()
    for name in "ab":
        assert cli("submit", "noop", "--id", name, "--key", "k", "--debounce", "1h").exit_code == 0
    assert json.loads(cli("jobs", "show", "b", "--json").stdout)["id"] == "a"
    assert "unique needs a key" in cli("submit", "noop", "--unique", "unstarted").stderr

    jobs = [lab.client.submit("exclusive", args=[n], meta={"tenant": n}) for n in range(2)]
    until(lambda: lab.started() and "waiting for limit" in cli("jobs", "list").stdout)
    (name,) = (
        x["name"] for x in json.loads(cli("limits", "list", "--json").stdout) if x["waiting"]
    )
    assert "changed from concurrency 1" in cli("limits", "set", name, "--concurrency", "2").stdout
    assert "changed" not in cli("limits", "reset", name).stdout
    assert "NAME=VALUE" in cli("jobs", "list", "--meta", "tenant").stderr
    listed = json.loads(cli("jobs", "list", "--meta", "tenant=1", "--json").stdout)
    assert [job["id"] for job in listed] == [jobs[1].id]
    lab.open_gate("open")
