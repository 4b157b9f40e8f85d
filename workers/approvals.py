"""An order that waits for a person's approval, and is refunded without one.

In this folder: `broker-sched dev approvals:app`, and then:

    broker-sched submit approvals.fulfil 17 250000 --key order-17
    broker-sched jobs signal --task approvals.fulfil --key order-17 approval '{"approved": true}'
"""

import logging
from datetime import timedelta

from pydantic import BaseModel

from broker_sched import App, Cancelled, SignalTimeout, StepFailed, Steps

app = App("approvals")
log = logging.getLogger("approvals")

NEEDS_APPROVAL_FROM = 100_000


class Receipt(BaseModel):
    payment: str
    cents: int


def charge(order: int, cents: int) -> Receipt:
    # A step may run twice after a crash, so a real provider gets this as its idempotency key.
    return Receipt(payment=f"payment-{order}", cents=cents)


def refund(receipt: Receipt) -> None:
    log.info("refunded %d cents of %s", receipt.cents, receipt.payment)


@app.task
def ship(order: int) -> str:
    return f"parcel-{order}"


def is_approved(steps: Steps, order: int) -> bool:
    """Asks once a day, for three days."""
    for _ in range(3):
        steps.run("ask", log.info, "order %d waits for an approval", order)
        try:
            return bool(steps.wait_for("approval", timeout=timedelta(days=1))["approved"])
        except SignalTimeout:
            continue
    return False


@app.durable
def fulfil(steps: Steps, order: int, cents: int) -> str:
    receipt = steps.run("charge", charge, order, cents)
    try:
        if cents < NEEDS_APPROVAL_FROM or is_approved(steps, order):
            return f"shipped as {steps.call('ship', ship.prepare(order))}"
    except (StepFailed, Cancelled):
        steps.run("refund", refund, receipt)
        raise
    steps.run("refund", refund, receipt)
    return "refunded"
