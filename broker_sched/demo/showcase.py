"""A pretend shop that stays busy, so that the dashboard has something to show."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Callable

from rich.console import Console

from broker_sched.app import App
from broker_sched.demo import environment
from broker_sched.durable.steps import Steps
from broker_sched.model.job import DEFAULT_QUEUE
from broker_sched.model.journal import SignalTimeout
from broker_sched.model.limits import Limit
from broker_sched.model.priority import Priority
from broker_sched.model.retry import Retry
from broker_sched.tasks.context import current_job
from broker_sched.web.process import server_in_thread
from broker_sched.workflow import Workflow

_REGIONS = ["north", "east", "south", "west", "islands"]


def run() -> None:
    """Runs the shop until it is interrupted."""
    console = Console(highlight=False)
    with environment.throwaway_app(console, [DEFAULT_QUEUE, "mail"]) as app:
        take_order = _register_shop(app)
        _register_reports(app)
        with server_in_thread(app) as server, app.running(concurrency=12, grace=0):
            console.print("A pretend shop is taking orders, until Ctrl-C.")
            console.print(f"Watch it at {server.http_url}", soft_wrap=True)
            for order in itertools.count(1000):
                server.check()
                take_order(order)
                orders_per_second = 3 + 2 * math.sin(time.monotonic() / 20)
                time.sleep(random.expovariate(orders_per_second))


def _register_shop(app: App) -> Callable[[int], None]:
    """Registers the shop's tasks, and returns the function that submits an order's jobs."""

    @app.task(name="mail.send", queue="mail")
    async def send_mail(to: str, subject: str) -> str:
        await asyncio.sleep(random.uniform(0.05, 0.5))
        return "sent"

    @app.task(
        name="card.charge",
        priority=Priority.HIGH,
        retry=Retry(max_retries=2, delay=2),
        limits=[Limit("bank", rate="5/s")],
    )
    async def charge(order: int, cents: int) -> dict[str, int]:
        await asyncio.sleep(random.uniform(0.2, 1.2))
        if random.random() < 0.2:
            raise ConnectionError("the bank did not answer")
        return {"order": order, "charged": cents}

    @app.task(name="photo.resize", priority=Priority.LOW, retry=Retry(max_retries=0))
    def resize(path: str, sizes: list[int]) -> None:
        if path.endswith(".txt"):
            raise ValueError(f"{path} is no image")
        for done in range(len(sizes)):
            current_job().progress(done, len(sizes))
            time.sleep(1)

    @app.task(name="order.expire")
    def expire(order: int) -> str:
        return f"order {order} was never paid"

    @app.durable(name="order.review")
    def review(steps: Steps, order: int) -> str:
        """Send it the signal from its page in the dashboard."""
        steps.call("ask", send_mail.prepare("sales@example.org", f"Approve order {order}?"))
        try:
            steps.wait_for("approval", timeout=300)
        except SignalTimeout:
            return "nobody has approved it"
        steps.call("charge", charge.prepare(order, cents=250_000))
        return "approved"

    def take_order(order: int) -> None:
        send_mail.submit(f"customer{order % 97}@example.org", subject=f"Order {order}")
        charge.submit(order, cents=random.randrange(500, 20_000))
        if order % 10 == 0:
            expire.options(delay=120, key=f"order-{order}").submit(order)
        if order % 50 == 0:
            review.submit(order)
        if order % 8 == 0:
            resize.submit(f"uploads/{order}.{'jpg' if order % 40 else 'txt'}", [64, 256, 1024])

    app.schedule("newsletter", send_mail.prepare("all@example.org", "News"), cron="0 9 * * MON")
    return take_order


def _register_reports(app: App) -> None:
    @app.task(name="sales.regions")
    async def regions() -> list[str]:
        await asyncio.sleep(1)
        return _REGIONS

    @app.task(name="sales.total", retry=Retry(max_retries=0))
    async def total(region: str) -> int:
        await asyncio.sleep(random.uniform(1, 5))
        if random.random() < 0.05:
            raise TimeoutError(f"the database of {region} is slow")
        return random.randrange(10_000)

    @app.task(name="report.write")
    async def write(*parts: object) -> None:
        await asyncio.sleep(2)

    flow = Workflow("sales-report")
    totals = flow.step("totals", total).for_each(flow.step("regions", regions), max_parallel=3)
    report = flow.step("merge", write, totals, flow.step("exchange rates", write))
    flow.step("pdf", write, report)
    flow.step("spreadsheet", write, report)
    flow.step("clean up", write).after("pdf", "spreadsheet").when("always")
    app.schedule("sales-report", flow, every=20, overlap="skip")
