"""`doctor` on a real namespace."""

import json

from tests.support.lab import QUEUE_TYPE, until


def test_doctor_leads_from_nothing_to_a_healthy_fleet(lab, cli):
    def findings():
        done = cli("doctor", "--json")
        found = {f["check"]: f["fix"] for f in json.loads(done.stdout) if f["verdict"] == "problem"}
        assert done.exit_code == bool(found)
        return found

    lab.settings["request_timeout"] = 2
    assert "broker-sched setup" in findings()["topology"]
    lab.cli("setup")
    assert "broker-sched server" in findings()["server"]
    del lab.settings["request_timeout"]
    lab.server()
    lab.client.submit("noop")
    assert "worker APP --queue default" in until(findings)["queues"]
    lab.worker()
    until(lambda: not findings())
    # A finding's fix is on indented lines below it.
    rows = [line.split() for line in cli("doctor").stdout.splitlines() if not line.startswith(" ")]
    verdicts = {check: verdict for verdict, check, *_ in rows}
    named = "broker permissions topology priority size retries server tracker workers queues clocks"
    loose = {"priority": "warning"} if QUEUE_TYPE == "quorum" else {}
    assert verdicts == dict.fromkeys(named.split(), "ok") | loose


def test_doctor_names_a_queue_with_other_arguments(lab, cli):
    lab.cli("setup")
    lab.channel.queue_delete(lab.names.queue("default"))
    lab.channel.queue_declare(lab.names.queue("default"), durable=True)
    done = cli("doctor")
    assert (done.exit_code, "inequivalent arg" in done.stdout) == (1, True), (done, done.output)
