"""An order expires 30 minutes after it was placed, unless it is paid first.

In this folder: `broker-sched dev orders:app`, and then `python orders.py`.
"""

import logging
from datetime import timedelta

from broker_sched import App, JobHandle

app = App("orders")
log = logging.getLogger("orders")


@app.task(name="order.expire")
def expire(number: int) -> str:
    log.info("order %d was not paid in time", number)
    return "expired"


def place(number: int, time_to_pay: timedelta = timedelta(minutes=30)) -> JobHandle[str]:
    return expire.options(delay=time_to_pay, key=f"order-{number}").submit(number)


def pay(number: int) -> bool:
    """Cancels the order's expiry, and returns whether that certainly came in time."""
    return expire.cancel(key=f"order-{number}") == "cancelled"


if __name__ == "__main__":
    import time

    first = int(time.time())  # A key is remembered, so each run needs new numbers.
    place(first)
    forgotten = place(first + 10**10, timedelta(seconds=1))
    print("paid in time:", pay(first))
    print("the other order:", forgotten.result(timeout=30))
