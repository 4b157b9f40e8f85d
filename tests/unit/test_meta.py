"""`meta` as it passes from job to job, and paths into a job."""

import dataclasses

import pydantic
import pytest

from broker_sched import App, BrokerSchedError, ConfigError, Limit
from broker_sched.client.runs import run_request
from broker_sched.model import codec
from broker_sched.model.labels import read_entries
from broker_sched.tasks.context import CURRENT, CurrentJob
from broker_sched.testing import run_job
from broker_sched.testing.capturing import Capture


@pytest.fixture
def in_a_job():
    meta = {"tenant": 17, "locale": "de", "request": "r1"}
    token = CURRENT.set(CurrentJob("j", "parent", "default", 1, 0, meta, None, print, bool))
    yield
    CURRENT.reset(token)


def an_app(**options):
    app = App(url="amqp://localhost", **options)
    return app, app.task(name="child")(lambda: None)


@pytest.mark.usefixtures("in_a_job")
def test_a_child_inherits_the_chosen_entries_unless_it_sets_them():
    app, child = an_app(inherit_meta=["tenant", "locale", "absent"])
    with Capture() as captured:
        child.submit()
        child.options(meta={"locale": "fr", "own": 1}).submit_many([()])
        app.submit({"task": "child"})
        an_app()[1].submit()
    assert [job.meta for job in captured.jobs] == [
        {"tenant": 17, "locale": "de"},
        {"tenant": 17, "locale": "fr", "own": 1},
        {"tenant": 17, "locale": "de"},
        None,
    ]
    assert child.prepare().meta == {"tenant": 17, "locale": "de"}


def test_a_cancelled_job_hands_on_no_work_but_may_clean_up():
    app, child = an_app(inherit_meta=["tenant"])

    @app.task
    def parent():
        child.options(id="its own", meta={"tenant": 1}).submit()
        try:
            child.options(id="next page").submit()
        finally:
            child.options(id="clean-up").submit()

    with Capture() as captured, pytest.raises(BrokerSchedError, match="is cancelled"):
        run_job(app, parent.options(meta={"tenant": 17}).prepare(), cancelled=True)
    assert [job.id for job in captured.jobs] == ["its own", "clean-up"]


def test_nothing_is_inherited_outside_a_job():
    assert an_app(inherit_meta=["tenant"])[1].prepare().meta is None


@pytest.mark.usefixtures("in_a_job")
def test_a_run_inherits_and_its_steps_get_the_runs_entries():
    app, _ = an_app(inherit_meta=["tenant", "locale"])
    steps = {"a": {"task": "child"}, "b": {"task": "child", "meta": {"tenant": 1}}}
    flow = {"name": "w", "steps": steps}
    request = run_request(flow, None, app._client()._builder, meta={"locale": "fr", "own": 1})
    sent = codec.decode(request.body)
    assert sent["meta"] == {"tenant": 17, "locale": "fr", "own": 1}
    assert sent["steps"]["a"]["meta"] == {"tenant": 17, "locale": "fr"}
    assert sent["steps"]["b"]["meta"] == {"tenant": 1, "locale": "fr"}
    assert "meta" not in steps["a"]


def test_inherit_meta_takes_names():
    assert an_app(inherit_meta="tenant")[0]._inherit_meta == ["tenant"]
    with pytest.raises(ConfigError, match="a list of names"):
        an_app(inherit_meta=True)


class Order(pydantic.BaseModel):
    tenant: str = "main"
    lines: list[int] = []


@dataclasses.dataclass
class Basket:
    order: Order


def permit_keys(per, *calls):
    app = App(url="amqp://localhost")

    @app.task(limits=[Limit("l", concurrency=1, per=per)])
    def ship(basket: Basket, note: str = "") -> None: ...

    jobs = [ship.options(meta=meta).prepare(Basket(order)) for order, meta in calls]
    return [ship._definition.permits_for(job)[0].key for job in jobs]


def test_a_limit_is_per_a_path_into_an_argument():
    orders = Order(), Order(tenant="main", lines=[1]), Order(tenant="other", lines=[1, 2])
    first, same, other = permit_keys("basket.order.tenant", *((each, {}) for each in orders))
    assert first == same != other
    none, first, same = permit_keys("basket.order.lines.0", *((each, {}) for each in orders))
    assert none != first == same


def test_a_limit_is_per_a_path_into_meta():
    metas = {"tenant": 17}, {"tenant": "17", "x": 1}, {"tenant": 18}, {}, {"x": 2}
    first, same, other, none, also_none = permit_keys("meta.tenant", *((Order(), m) for m in metas))
    assert first == same != other != none == also_none


@pytest.mark.parametrize(
    ("per", "message"),
    [
        ("baskt.order", "but 'baskt' is no parameter.*basket"),
        ("basket.", "is no path"),
        ("basket. order", "is no path"),
        ("meta", "which is no parameter"),
    ],
)
def test_a_path_that_leads_nowhere_is_refused(per, message):
    with pytest.raises(ConfigError, match=message):
        permit_keys(per)


def test_a_path_that_has_two_readings_is_refused():
    with pytest.raises(ConfigError, match="the job's meta or the parameter"):
        App().task(name="t", limits=[Limit("l", rate="1/s", per="meta.a")])(lambda meta: None)


def test_a_filter_as_people_type_it():
    assert read_entries([" tenant = 17 ", "q=a=b", "tenant=17"]) == {"tenant": "17", "q": "a=b"}
    for texts, message in [(["17"], "NAME=VALUE"), (["a=1", "a=2"], "two values")]:
        with pytest.raises(ValueError, match=message):
            read_entries(texts)
