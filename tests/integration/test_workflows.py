import json
from datetime import date

import pytest

from broker_sched import JobSkipped, RequestFailed, RunFailed, Workflow
from tests.support.clients import either_client
from tests.support.lab import until


def states(run):
    return " ".join(step.state for step in run.status().steps)


def flow_of(**steps):
    return {"name": "test", "steps": steps}


def test_map_reduce_built_in_python(on_both):
    app = on_both.app()

    @app.task
    def days(first: date, count: int) -> list[date]:
        return [first.replace(day=n + 1) for n in range(count)]

    @app.task(queue="other")
    async def weigh(day: date, *, by: int) -> int:
        return day.day * by

    @app.task
    def merge(weights: list[int], note: dict):
        return [weights, note]

    flow = Workflow("report", params={"count": 30})
    listed = flow.step("days", days, date(2027, 1, 1), count=flow.param("count"))
    weights = flow.step("weights", weigh, by=2).for_each(listed, max_parallel=4)
    flow.step("merge", merge, weights, {"$result": "just data"})
    with app.running():
        run = app.submit_run(flow, key="k", meta={"token": "hunter2"})
        assert run.result(30)["merge"] == [list(range(2, 62, 2)), {"$result": "just data"}]
        assert (app.submit_run(flow, key="k").id, run.status().meta) == (run.id, {"token": "***"})
        assert [(s.level, s.items) for s in run.status().steps][1] == (2, {"succeeded": 30})
        assert app.submit_run(flow, {"count": 0}).result(30)["merge"][0] == []
        unwatched = app.submit_run(flow)
    with app.running():
        assert app.get_run(unwatched.id).status().state == "succeeded"


def test_a_child_does_not_wait_for_its_parents_level(lab):
    lab.fleet()
    flow = flow_of(
        slow={"task": "gated", "args": ["slow"]},
        quick={"task": "add", "args": [1, 2]},
        child={"task": "add", "args": [{"$result": "quick"}, 1], "delay": 0.05},
    )
    assert lab.client.submit_run(flow).job("child").result(30) == 4
    assert lab.ledger("end") == []


def test_a_failure_skips_its_descendants_at_once_and_a_resume_repeats_only_those(on_both):
    lab = on_both
    lab.fleet()
    run = lab.client.submit_run(
        flow_of(
            A={"task": "sleep", "args": ["A"]},
            B={"task": "fail.unless", "args": ["B"], "after": "A"},
            C={"task": "sleep", "args": ["C"], "after": ["B"]},
            D={"task": "gated", "args": ["D"]},
            E={"task": "sleep", "args": ["E"], "after": ["C", "D"]},
            alert={"task": "identity", "args": [{"$outcome": "B"}], "when": "failed"},
            calm={"task": "noop", "after": ["A"], "when": "failed"},
        )
    )
    with pytest.raises(JobSkipped):
        run.job("E").result(30)
    assert run.job("alert").result(30) == {
        "state": "failed",
        "error": {"type": "KeyError", "message": "'B'"},
    }
    with pytest.raises(RequestFailed, match="still running"):
        run.resume()
    lab.open_gate("open")
    with pytest.raises(RunFailed, match="step 'B': KeyError"):
        run.result(30)
    assert states(run) == "succeeded failed skipped succeeded skipped succeeded skipped"
    lab.open_gate("B")
    run.resume()
    assert run.result(30)["E"] == "E"
    assert sorted(lab.started()) == list("ABBCDE")


def test_failed_items(on_both):
    lab = on_both
    lab.fleet()
    step = {"task": "invert", "args": ["mended"], "for_each": [1, 0, 2]}
    assert lab.client.submit_run(flow_of(a=step | {"allow_failures": True})).result(30) == {
        "a": [1, None, 0.5]
    }
    run = lab.client.submit_run(flow_of(a=step))
    with pytest.raises(RunFailed, match=r"1 of its jobs did not succeed.*/a/1"):
        run.result(30)
    lab.open_gate("mended")
    assert lab.client.request("dead.replay", {"ids": [f"{run.id}/a/1"]}) == {"count": 1}
    assert run.result(30) == {"a": [1, "mended", 0.5]}
    assert len(lab.started()) == 7


def test_what_cannot_be_resolved_fails_its_step(lab):
    lab.fleet()
    run = lab.client.submit_run(
        flow_of(
            big={"task": "identity", "args": ["x" * 600_000]},
            twice={"task": "echo", "args": [{"$result": "big"}] * 2},
            items={"task": "echo", "for_each": {"$result": "big"}},
            gather={"task": "echo", "args": [{"$result": "big"}], "for_each": list(range(11))},
        )
    )
    with pytest.raises(RunFailed) as failed:
        run.result(60)
    reasons = [step.reason for step in failed.value.status.steps]
    assert reasons == [None, "too_large", "invalid_arguments", "too_large"]


@either_client
def test_cancelling_a_run_and_resuming_it(on_both, make):
    lab = on_both
    lab.fleet()
    run = make(lab).submit_run(
        flow_of(
            fan={"task": "gated.async", "for_each": [1, 2, 3], "max_parallel": 2},
            tidy={"task": "sleep", "args": ["tidy"], "after": "fan", "when": "always"},
        )
    )
    until(lambda: run.status().steps[0].items == {"running": 2, "waiting": 1})
    assert run.cancel() == "already_started"
    with pytest.raises(RunFailed, match="cancelled"):
        run.result(30)
    assert (run.status().counts, run.cancel()) == ({"cancelled": 5}, "already_finished")
    lab.open_gate("open")
    run.resume()
    assert run.job("fan").result(30) == run.result(30)["fan"] == [1, 2, 3]


def test_cancelling_single_steps(lab):
    lab.fleet()
    run = lab.client.submit_run(
        flow_of(
            fan={"task": "gated.async", "for_each": [1, 2, 3], "max_parallel": 1},
            unwanted={"task": "sleep", "args": ["unwanted"], "after": "fan", "when": "always"},
        )
    )
    assert (run.job("unwanted").cancel(), run.job("fan").cancel()) == (
        "cancelled",
        "already_started",
    )
    with pytest.raises(RunFailed):
        run.result(30)
    assert (states(run), set(lab.started()) <= {1}) == ("cancelled cancelled", True)


def test_retention_keeps_a_run_until_it_has_ended_and_then_removes_it_whole(on_both):
    lab = on_both
    lab.server(retention=0.2)
    lab.worker()
    flow = flow_of(a={"task": "noop"}, b={"task": "gated", "args": ["b"], "after": "a"})
    run = lab.client.submit_run(flow)
    until(lab.started)
    lab.client.submit("noop", id="younger")
    until(lambda: not lab.client.request("jobs.list", {"ids": ["younger"]})["jobs"])
    assert run.job("a").status().state == "succeeded"
    lab.open_gate("open")
    until(lambda: not lab.client.request("jobs.list")["jobs"])
    assert lab.client.request("runs.list")["runs"] == []


def test_a_run_with_many_steps_is_read_in_pages(lab):
    lab.fleet()
    steps = {str(n): {"task": "identity", "args": [n]} for n in range(1500)}
    flow = flow_of(**steps, join={"task": "noop", "after": list(steps)})
    assert list(lab.client.submit_run(flow).result(90).values()) == [*range(1500), None]


def test_a_plain_amqp_client_is_told_of_a_duplicate_step(lab):
    lab.server()
    inbox = lab.inbox()
    steps = b'{"a": {"task": "t"}, "a": {"task": "t"}}'
    body = b'{"op": "runs.submit", "params": {"name": "w", "steps": %b}}' % steps
    lab.publish(body, "", lab.names.control, reply_to=inbox)
    assert "duplicate step or field, 'a'" in json.loads(lab.receive(inbox)[1])["error"]["message"]
