import sys

import pytest

from broker_sched.hooks.loading import HOOKS
from broker_sched.model.job import Job
from broker_sched.model.states import Reason
from broker_sched.protocol.requests import OPERATIONS
from broker_sched.settings import Settings
from tests.support import schemas
from tests.support.lab import ROOT
from tests.support.pages import blocks


def test_the_readmes_program_needs_no_setting(lab):
    (lab.folder / "tasks.py").write_text(blocks("README.md")[0])
    done = lab.run(sys.executable, "tasks.py", url=None, database_url=None)
    assert (done.stdout, done.stderr) == ("5\n", "")


def test_the_shop_example(lab):
    (lab.folder / "shop.py").write_text((ROOT / "workers/shop.py").read_text())
    worker = lab.fleet(app="shop:app")
    assert lab.run(sys.executable, "shop.py").stdout.startswith("charged 12.50\nchecksum ")
    worker.says("sent the receipt for order 17")


def test_the_orders_example(lab):
    (lab.folder / "orders.py").write_text((ROOT / "workers/orders.py").read_text())
    lab.fleet(app="orders:app")
    done = lab.run(sys.executable, "orders.py")
    assert done.stdout == "paid in time: True\nthe other order: expired\n"


def test_the_wordcount_example_and_its_schedule(lab):
    (lab.folder / "wordcount.py").write_text((ROOT / "workers/wordcount.py").read_text())
    (lab.folder / "a.md").write_text("Queue queue retry")
    (lab.folder / "b.md").write_text("queue")
    lab.start("server", "wordcount:app").says("server is ready")
    lab.worker(app="wordcount:app")
    assert lab.run(sys.executable, "wordcount.py", ".").stdout == "{'queue': 3, 'retry': 1}\n"
    (run_id,) = lab.client.request("schedules.trigger", {"name": "weekly-report"})["ids"]
    assert "top" in lab.client.get_run(run_id).result(30)


def test_the_tests_in_the_page_on_testing(lab):
    shop, *tests = blocks("docs/testing.md")
    (lab.folder / "shop.py").write_text(shop)
    (lab.folder / "test_shop.py").write_text("\n".join(tests))
    assert "3 passed" in lab.run(sys.executable, "-m", "pytest", "test_shop.py").stdout


def test_the_published_schemas_are_current():
    for name, schema in schemas.generated().items():
        assert schemas.published(name) == schema, "run python -m tests.support.schemas"


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("settings", [name.upper() for name in Settings.model_fields]),
        ("failures", list(Reason)),
        ("plugins", HOOKS),
        ("wire-protocol", [*OPERATIONS, *Job.__struct_fields__]),
    ],
)
def test_the_manual_names_all_of_the_contract(page, names):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []
