"""What a view would call."""

from django.db import transaction

from jobs import app
from store.models import Order
from store.tasks import confirm


@transaction.atomic
def place_order(email: str, *, is_paid: bool) -> str:
    """Returns the job's id. No job is sent if the transaction is rolled back."""
    job = confirm.prepare(Order.objects.create(email=email).id)
    transaction.on_commit(lambda: app.submit(job))
    if not is_paid:
        raise ValueError("the card was refused")
    return job.id
