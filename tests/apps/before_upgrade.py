"""The app and the client program of the upgrade test. Only a past release's code runs them.

`python -m before_upgrade STAGE` calls the function of that name, and prints its result as JSON.
"""

import json
import sys

from sample import LAB, app, gated, note

import broker_sched
from broker_sched import Client, Retry, RetryLater

note("source", broker_sched.__path__[0])


@app.task(name="item")
def item(gate):
    return gated("item", gate)


@app.task(name="retry.until", retry=Retry(max_retries=1000))
def retry_until(gate):
    if not (LAB / f"gate-{gate}").exists():
        raise RetryLater(0.8)
    return "retried"


def with_the_old_server(client):
    client.submit("add", args=[1, 1], id="succeeded").result(30)
    client.submit("sleep", args=["plain"], id="plain", queue="mail")
    client.submit("retry.until", args=["open"], id="retrying")
    client.submit("fail.unless", args=["open"], id="dead")
    client.submit("sleep", args=["timed"], id="timed", delay=3600)
    for job_id in ("keyed", "duplicate"):
        client.submit("sleep", args=["keyed"], id=job_id, key="k", delay=3600).status()
    for job_id in ("holds-permit", "needs-permit"):
        client.submit("exclusive", args=[job_id], id=job_id)
    client.submit("sleep", args=["cancelled"], id="cancelled-timed", delay=3600).cancel()
    client.submit("sleep", args=["cancelled"], id="cancelled-queued", queue="mail").cancel()
    client.request("queues.pause", {"name": "later"})
    client.request("schedules.put", {"name": "s", "every": 1, "job": {"task": "tick"}})
    steps = {
        "gates": {"task": "identity", "args": [["early", "open", "open"]]},
        "fan": {"task": "item", "for_each": {"$result": "gates"}, "max_parallel": 1},
        "join": {"task": "identity", "args": [{"$result": "fan"}]},
    }
    client.submit_run({"name": "w", "steps": steps}, id="run")


def with_no_server(client):
    client.submit("sleep", args=["paused"], id="paused", queue="later")
    client.submit("sleep", args=["unrecorded"], id="unrecorded")
    client.submit("odd", args=["exit"], id="unrecorded-dead")
    client.submit("sleep", args=["unadmitted"], id="unadmitted", delay=0.1)
    client.submit("sleep", args=["keyed"], id="late-duplicate", key="k")


def with_the_new_server(client):
    client.request("dead.replay", {"ids": ["dead"]})
    client.request("queues.resume", {"name": "later"})
    client.job("timed").move(delay=0)
    client.job("duplicate").move(delay=0)
    client.submit("exclusive", args=["new"], id="new", key="new", delay=0.1)
    results = {job_id: client.job(job_id).result(60) for job_id in sys.argv[2:]}
    return results | {"run": client.get_run("run").result(60)["join"]}


if __name__ == "__main__":
    with Client() as client:
        print(json.dumps(globals()[sys.argv[1]](client)))
