"""A small shop. In this folder: `broker-sched dev shop:app`, and then `python shop.py`."""

import asyncio
import hashlib
import logging
from dataclasses import dataclass
from decimal import Decimal

from broker_sched import App, Priority, Retry, RetryLater, current_job

app = App("shop")
log = logging.getLogger("shop")


@dataclass
class Order:
    number: int
    email: str
    total: Decimal


@app.task(name="card.charge", priority=Priority.HIGH, retry=Retry(give_up_on=ValueError))
def charge(order: Order) -> Decimal:
    if order.total <= 0:
        raise ValueError("there is nothing to charge")
    if current_job().attempt == 1:
        raise RetryLater(1, "this example's bank is always busy at first")
    send_receipt.submit(order)
    return order.total


@app.task(name="mail.receipt", queue="mail")
async def send_receipt(order: Order) -> None:
    await asyncio.sleep(0.1)  # Stands for the mail server.
    log.info("sent the receipt for order %d", order.number)


@app.task(name="report.checksum", priority=Priority.LOW, timeout=60)
def checksum(rounds: int) -> str:
    """CPU-bound. Its timeout puts it in a child process."""
    digest = b""
    for done in range(rounds):
        digest = hashlib.pbkdf2_hmac("sha256", digest, b"shop", 10_000)
        current_job().progress(done + 1, rounds)
    return digest.hex()[:8]


if __name__ == "__main__":
    report = checksum.submit(20)
    payment = charge.submit(Order(17, "a@example.org", Decimal("12.50")))
    print("charged", payment.result(timeout=30))
    print("checksum", report.result(timeout=30))
