"""The same Celery programs on Celery's own worker and on ours: results, states and signals."""

import collections
import json

import pytest

from tests.support.celery_site import Site
from tests.support.redis import redis_url


@pytest.fixture
def backends(request, tmp_path):
    """A result backend for each of the two workers."""
    if request.param == "redis":
        with redis_url() as url:
            yield [f"{url}/1", f"{url}/2"]
    elif request.param == "database":
        postgres = request.getfixturevalue("postgres")
        urls = (postgres.new_database() for _ in range(2))
        yield [f"db+postgresql+psycopg://{url.partition('://')[2]}" for url in urls]
    else:
        yield ["rpc://"] * 2


def observations(site, programs, worker):
    """What the programs printed, with their tasks' histories, and the steps of their canvases."""
    assert programs.popen.wait(170) == 0, programs.output
    printed = programs.output.splitlines()[-1]
    assert {k: v for k, v in json.loads(printed).items() if "did not finish" in str(v)} == {}
    worker.stop()
    histories = collections.defaultdict(dict)
    for entry in site.ledger("seen"):
        histories[entry["id"]].setdefault(entry["message"], []).append(entry["what"])

    def fill_in(part):
        if "history of" not in part:
            return part
        return {
            message: [what for what in history if what != part["without"]]
            for message, history in histories[part["history of"]].items()
        }

    found = json.loads(printed, object_hook=fill_in)
    found["steps"] = sorted(json.dumps([e["label"], e["inputs"]]) for e in site.ledger("node"))
    return json.loads(json.dumps(found).replace(site.name, "SITE"))


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("backends", "executor"),
    [("redis", "thread"), ("database", "process"), ("rpc", "thread")],
    indirect=["backends"],
)
def test_programs_observe_the_same_on_both_workers(lab, backends, executor):
    with (
        Site(lab.url, lab.folder / "theirs", lab.namespace, backends[0]) as theirs,
        Site(lab.url, lab.folder / "ours", lab.namespace, backends[1]) as ours,
    ):
        ours.variables["SHOP_EXECUTOR"] = executor
        for site in (theirs, ours):  # Processes would race to make a database's tables.
            site.python("app.AsyncResult('any').state")
        server = ours.our_server()
        workers = {theirs: theirs.celery_worker(), ours: ours.our_worker()}
        workers[theirs].says(" ready.")
        workers[ours].says("is ready")
        server.says("server is ready")
        programs = {site: site.spawn("-m", "celery_programs") for site in workers}
        expected, got = (observations(site, programs[site], workers[site]) for site in workers)

        different = [name for name in expected if got[name] != expected[name]]
        assert not different, "\n".join(f"{expected[name]}\n{got[name]}" for name in different)
        story = ["received", "prerun add", "success", "postrun SUCCESS"]
        assert got["success_and_failure"][0] == [5, "SUCCESS", {"0/0": story}]
        assert "hard" in [entry["label"] for entry in ours.ledger("finally")]
        expected, got = ([e["signal"] for e in site.ledger("worker")] for site in workers)
        assert set(got) == set(expected)
        assert got[0] == expected[0] == "celeryd_init"
        assert got[-1] == expected[-1] == "worker_shutdown"
