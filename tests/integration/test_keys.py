"""Unique and debounced jobs, from the submit to the worker."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.lab import until


def test_bursts_from_several_clients_never_lose_the_last_submit(on_both):
    lab = on_both
    lab.fleet()
    if lab.settings["database_url"].startswith("postgres"):
        lab.server()
    options = {"task": "add", "key": "k", "debounce": 0.2, "debounce_max": 0.5}

    def burst(number):
        return lab.new_client().submit_many(options | {"args": [number, 0]} for _ in range(1250))

    with ThreadPoolExecutor(4) as pool:
        handles = [handle for each in pool.map(burst, range(8)) for handle in each]
    last = lab.client.submit(options | {"args": [99, 0]})
    assert last.result(60) == 99
    results = lab.client.request("jobs.wait", {"ids": [h.id for h in handles[::100]], "wait": 0})
    assert not results["missing"]
    assert {handle.result(60) for handle in handles[::100]} <= {*range(8), 99}
    assert lab.client.stats().total < len(handles) / 4


def test_a_cancel_by_key_hits_every_unfinished_job_that_has_it(lab):
    lab.fleet()
    lab.client.request("queues.pause", {"name": "default"})
    jobs = []
    for _ in range(2):
        jobs.append(lab.client.submit("noop", key="k", debounce=0.01))
        until(lambda: jobs[-1].status().state == "queued")
    jobs.append(lab.client.submit("noop", key="k", debounce=600))
    other = lab.client.submit("add", args=[1, 2], key="k", debounce=0.01)
    assert lab.client.cancel("noop", key="k") == "pending"
    lab.client.request("queues.resume", {"name": "default"})
    assert other.result(30) == 3
    assert [(job.status().id, job.status().state) for job in jobs] == [
        (job.id, "cancelled") for job in jobs
    ]


def test_a_bare_client_gets_a_second_job_once_the_first_has_started(lab):
    lab.fleet()
    job = {"task": "exclusive", "key": "k", "unique": "unstarted"}
    lab.publish(job | {"id": "a", "args": ["a"]})
    until(lab.started)
    # `c` comes only once `b` waits in the store. While `b` is on its way to a worker, the server
    # is unsure of a duplicate, and makes a job of it if `b` starts within the clock margin.
    for name in "bc":
        lab.publish(job | {"id": name, "args": [name]})
        until(lambda name=name: lab.client.job(name).status().waiting_for)
    lab.open_gate("open")
    lab.client.job("c").result(30)
    assert lab.client.job("c").status().id == "b"
    assert lab.started() == ["a", "b"]


def test_an_invalid_job_is_a_dead_letter_also_if_it_goes_straight_to_the_server(lab):
    lab.server()
    lab.publish({"task": "noop", "id": "j", "debounce": 1}, exchange=lab.names.admit)
    status = lab.ended(lab.client.job("j"))
    assert (status["state"], status["reason"]) == ("failed", "invalid_job")
    assert "debounce needs a key" in status["error"]["message"]
