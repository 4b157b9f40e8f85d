"""What a view would call."""

from broker_sched_django import app
from django.db import connection, transaction

from broker_sched import JobHandle
from store.models import Order
from store.tasks import confirm


@transaction.atomic
def place_order(email: str, *, is_paid: bool) -> JobHandle[str]:
    """The job exists if and only if the order does."""
    order = Order.objects.create(email=email)
    job = app.submit_in(connection, confirm.prepare(order.id))
    if not is_paid:
        raise ValueError("the card was refused")
    return job
