"""Finding and changing jobs by their `meta`."""

import pytest

from broker_sched import RequestFailed
from tests.support.lab import until


def found(lab, **meta):
    return sorted(job["id"] for job in lab.client.request("jobs.list", {"meta": meta})["jobs"])


def test_one_filter_finds_and_cancels_all_of_a_tenant(on_both):
    lab = on_both
    lab.server()
    ours = {"tenant": 17, "plan": "100%", "trial": True, "deep": {"a": 1}}
    lab.client.submit("noop", id="queued", meta=ours)
    lab.client.submit("noop", id="timed", meta=ours | {"plan": "x"}, delay=600)
    lab.publish({"task": "noop", "id": "foreign", "meta": {"tenant": "17"}})
    steps = {"a": {"task": "noop", "delay": 600}, "b": {"task": "noop", "after": "a", "meta": ours}}
    lab.client.submit_run({"name": "w", "steps": steps}, id="r")
    lab.client.submit("noop", id="other", meta={"tenant": 170, "was": 17})
    lab.client.submit("noop", id="plain", args=[{"meta": {"tenant": 17}}])

    until(lambda: len(lab.client.request("jobs.list")["jobs"]) == 7)
    assert found(lab, tenant="17") == found(lab, tenant=17) == ["foreign", "queued", "r/b", "timed"]
    assert found(lab, plan="100%", trial="true") == ["queued", "r/b"]
    assert found(lab, plan="%") == found(lab, Tenant="17") == found(lab, a="1") == []
    assert lab.client.job("r/b").status().waiting_for == "parents"

    wanted = {"meta": {"tenant": "17"}}
    assert lab.client.request("jobs.cancel_many", wanted | {"dry_run": True})["count"] == 4
    assert lab.client.request("jobs.cancel_many", wanted)["count"] == 4
    left = lab.client.request("jobs.list", {"state": "queued"})["jobs"]
    assert sorted(job["id"] for job in left) == ["other", "plain"]

    for meta, message in [({}, "length >= 1"), ({"api_key": "k"}, "looks like a secret")]:
        with pytest.raises(RequestFailed, match=message):
            lab.client.request("jobs.cancel_many", {"meta": meta, "state": "queued"})
