"""A service in which a tenant's large import holds up no other tenant.

In this folder: `broker-sched dev tenants:app`, and then `python tenants.py`.
"""

import collections
import functools
import logging
import time

from broker_sched import App, Batch, Limit, current_job

# Whatever a job submits carries its tenant, so `jobs cancel --meta tenant=acme` finds all of it.
app = App("tenants", inherit_meta=["tenant"])
crm = Limit("crm", concurrency=4, per="meta.tenant")
log = logging.getLogger("tenants")


@functools.cache
def price_per_row(tenant: str) -> int:
    return len(tenant)  # In a real service, a query that is worth caching.


@app.task(fair_by="meta.tenant", limits=[crm])
def import_row(row: str) -> str:
    tenant = current_job().meta["tenant"]
    time.sleep(0.05)  # The call to the tenant's CRM.
    bill.submit(price_per_row(tenant))
    reindex.options(key=tenant).submit()
    return row.strip().title()


@app.task(batch=Batch(size=100, wait=0.5))
def bill(cents: list[int]) -> None:
    totals: collections.Counter[str] = collections.Counter()
    for job, amount in zip(current_job().batch, cents, strict=True):
        totals[job.meta["tenant"]] += amount
    log.info("one write for %d rows: %s", len(cents), dict(totals))


@app.task(debounce=1, debounce_max=30)
def reindex() -> None:
    log.info("reindexing %s", current_job().meta["tenant"])


@app.task
def forget_prices() -> None:
    price_per_row.cache_clear()


if __name__ == "__main__":
    rows = [(f"customer {number}",) for number in range(200)]
    large = import_row.options(meta={"tenant": "acme"}).submit_many(rows)
    small = import_row.options(meta={"tenant": "tiny"}).submit("corner shop")
    print("the small import:", small.result(timeout=30))
    print("the large one is still", large[-1].status().state)
    print("workers that forgot their prices:", len(forget_prices.broadcast().result(timeout=30)))
