from broker_sched_django import app

from store.models import Order


@app.task(name="order.confirm")
def confirm(order_id: int) -> str:
    order = Order.objects.get(id=order_id)
    order.is_confirmed = True
    order.save()
    return f"confirmed to {order.email}"
