"""`fair_key` and `fair_by`, as they are given, refused and kept from workers."""

import dataclasses
import json
import uuid

import pytest
from pydantic import BaseModel, Field

from broker_sched import App, ConfigError, InvalidJob, Job
from broker_sched.model.job import for_workers, read_job
from broker_sched.testing import Capture


class Order(BaseModel):
    tenant: int | str = 1


def place(order: Order, api_key: str = "hunter2"):
    pass


def task(**options):
    return App(url="amqp://localhost").task(**options)(place)


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        (Order(tenant=17), "17"),
        (Order(tenant="17"), "17"),
        (Order(), "1"),
        (Order(tenant=""), '""'),
    ],
)
def test_a_path_gives_the_key(order, expected):
    fair = task(fair_by="order.tenant")
    with Capture() as captured:
        fair.submit(order)
    assert captured.jobs[0].fair_key == fair.prepare(order).fair_key == expected


def test_jobs_without_the_entry_share_a_key_and_an_option_overrides_the_path():
    fair, tenant = task(fair_by="meta.tenant"), uuid.uuid4()
    assert fair.prepare(Order()).fair_key == "null"
    assert fair.options(meta={"tenant": tenant}).prepare(Order()).fair_key == str(tenant)
    assert fair.options(meta={"tenant": 1}, fair_key=0).prepare(Order()).fair_key == "0"


def test_a_value_that_is_secret_or_cannot_be_stored_is_hashed():
    keys = {task(fair_by="api_key").prepare(Order()).fair_key}
    tenants = "\0", "x" * 300, "https://bot:hunter2@example.org/hook"
    keys |= {task(fair_by="order.tenant").prepare(Order(tenant=t)).fair_key for t in tenants}
    assert [len(key) for key in keys] == [32] * 4


@pytest.mark.parametrize(
    ("path", "message"),
    [("ordr.tenant", "'ordr' is no parameter.*order"), ("meta.", "no path"), (len, "no path")],
)
def test_a_path_that_names_nothing_is_refused(path, message):
    with pytest.raises(ConfigError, match=message):
        task(fair_by=path)


@pytest.mark.parametrize("key", ["", "a\0", "x" * 256, 1.5, ["a"], True])
def test_a_key_that_is_no_short_text_or_whole_number_is_refused(key):
    with pytest.raises(InvalidJob, match="fair_key"):
        read_job(json.dumps({"task": "t", "fair_key": key}).encode(), 1000)


def test_a_worker_does_not_get_the_field():
    assert for_workers(b'{"task":"t","fair_key":"a"}') == b'{"task":"t"}'


TENANT = uuid.UUID(int=0xABC)


@dataclasses.dataclass
class Shop:
    region: int = 4


class Sale(BaseModel):
    tenant_id: uuid.UUID | None = Field(alias="tenantId")
    shop: Shop


def sell(sale: Sale, account: int = 0):
    pass


@pytest.mark.parametrize(
    ("path", "args", "expected"),
    [
        ("sale.tenant_id", [{"tenant_id": str(TENANT)}], str(TENANT)),
        ("sale.tenant_id", [{"tenantId": TENANT.hex.upper()}], str(TENANT)),
        ("sale.tenantId", [{"tenant_id": str(TENANT)}], str(TENANT)),
        ("sale.tenant_id", [{"tenantId": "no id"}], "no id"),
        ("sale.shop.region", [{"shop": {}}], "4"),
        ("sale.shop.region", [7], "null"),
        ("account", [{}, 17.0], "17"),
        ("account", [{}, " 17"], "17"),
    ],
)
def test_each_spelling_of_a_value_gives_the_same_key(path, args, expected):
    definition = App(url="amqp://localhost").task(fair_by=path)(sell)._definition
    assert definition.fair_key_for(Job("sell", args)) == expected


@pytest.mark.parametrize(
    ("path", "meant"), [("sale.tenant", "tenant_id"), ("sale.shop.regoin", "region")]
)
def test_a_field_that_the_hint_lacks_is_refused_as_the_app_loads(path, meant):
    app = App(url="amqp://localhost")
    app.task(fair_by=path)(sell)
    with pytest.raises(ConfigError, match=f"has no field .*did you mean '{meant}'"):
        app._registry.check()
