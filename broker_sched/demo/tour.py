"""A few real jobs on a real broker: priorities, a retry, a dead letter, a workflow and a wait."""

import itertools
import threading
import time
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from broker_sched.app import App
from broker_sched.client.handles import JobHandle
from broker_sched.demo import environment
from broker_sched.durable.steps import Steps
from broker_sched.logs import STATE_COLOURS
from broker_sched.model.job import DEFAULT_QUEUE
from broker_sched.model.priority import Priority
from broker_sched.model.retry import Retry
from broker_sched.model.states import State
from broker_sched.model.status import JobStatus
from broker_sched.tasks.context import current_job
from broker_sched.workflow import Workflow

_MAILS = {
    "newsletter": Priority.LOW,
    "receipt": Priority.MEDIUM,
    "shipping notice": Priority.HIGH,
    "password reset": Priority.CRITICAL,
}
# Each step, with the letters of the steps that it comes after.
NINE_JOBS = {
    "A": "",
    "B": "",
    "C": "A",
    "D": "B",
    "E": "CD",
    "F": "E",
    "G": "E",
    "H": "E",
    "I": "FGH",
}


def run() -> bool:
    """Runs the demo, and returns whether every job behaved as expected."""
    console = Console(highlight=False)
    with environment.throwaway_app(console, [DEFAULT_QUEUE]) as app:
        statuses = _run_jobs(app, console)
        findings = _findings(statuses) | _run_workflow(app, console) | _run_function(app, console)
    return _summarise(findings, console)


def _run_jobs(app: App, console: Console) -> dict[str, JobStatus]:
    is_busy = threading.Event()

    @app.task(name="report.build")
    def build_report(pages: int) -> str:
        is_busy.set()
        for page in range(pages):
            current_job().progress(page, pages)
            time.sleep(0.2)
        return f"{pages} pages"

    @app.task(name="mail.send")
    def send_mail(kind: str) -> str:
        time.sleep(0.4)
        return "sent"

    @app.task(name="card.charge", retry=Retry(delay=1))
    def charge(cents: int) -> str:
        if current_job().attempt < 3:
            raise ConnectionError("the bank is busy")
        return f"charged {cents / 100:.2f}"

    @app.task(name="photo.resize", retry=Retry(max_retries=1, delay=0.5))
    def resize(path: str) -> None:
        raise ValueError(f"{path} is no image")

    console.print("A server and a worker with one slot are starting.\n")
    with app.running(concurrency=1, grace=2):
        jobs: dict[str, JobHandle[Any]] = {"report": build_report.submit(10)}
        is_busy.wait(timeout=10)
        for kind, priority in _MAILS.items():
            jobs[kind] = send_mail.options(priority=priority).submit(kind)
        jobs["payment"] = charge.options(priority=3).submit(1250)
        jobs["thumbnail"] = resize.options(priority=2).submit("a.txt")
        with Live(console=console, auto_refresh=False) as live:
            while True:
                statuses = {name: job.status() for name, job in jobs.items()}
                live.update(_table(statuses), refresh=True)
                if all(status.state.is_final for status in statuses.values()):
                    return statuses
                time.sleep(0.1)


def _run_workflow(app: App, console: Console) -> dict[str, bool]:
    @app.task(name="work")
    def work(step: str) -> None:
        time.sleep(1)

    flow = Workflow("nine-jobs")
    for name, parents in NINE_JOBS.items():
        flow.step(name, work, name).after(*parents)
    console.print("" if console.is_terminal else "\n")
    console.print("Now a workflow of nine 1 s jobs, on four slots.\n")
    with app.running(concurrency=4, grace=2), Live(console=console, auto_refresh=False) as live:
        run = app.submit_run(flow)
        while True:
            status = run.status()
            table = Table("level", "step", "after", "state", box=None, pad_edge=False)
            for step in status.steps:
                table.add_row(str(step.level), step.name, ", ".join(step.after), _state(step.state))
            live.update(table, refresh=True)
            if status.finished_at is not None:
                break
            time.sleep(0.1)
    seconds = (status.finished_at - status.submitted_at).total_seconds()
    levels = max(step.level for step in status.steps)
    finding = f"Workflow: nine jobs in {levels} levels {status.state} in {seconds:.2f} s."
    return {finding: status.state is State.SUCCEEDED}


def _run_function(app: App, console: Console) -> dict[str, bool]:
    charges: list[int] = []

    @app.durable(name="order.fulfil")
    def fulfil(steps: Steps, order: int) -> str:
        steps.run("charge", charges.append, order)
        return f"approved by {steps.wait_for('approval')}"

    console.print("" if console.is_terminal else "\n")
    console.print("Last, a durable function waits for a signal while its worker is replaced.")
    with app.running(concurrency=1, grace=2):
        job = fulfil.submit(17)
        while job.status().state in (State.QUEUED, State.RUNNING):
            time.sleep(0.05)
    with app.running(concurrency=1, grace=2):
        job.signal("approval", "sales")
        result = job.result(timeout=30)
    finding = f"Durable function: the order was {result}; times charged: {len(charges)}."
    return {finding: charges == [17]}


def _state(state: State) -> Text:
    return Text(f"{state:<9}", STATE_COLOURS.get(state, ""))


def _table(statuses: dict[str, JobStatus]) -> Table:
    table = Table("job", "priority", "state", "attempt", "detail", box=None, pad_edge=False)
    for name, job in statuses.items():
        detail = job.result or ""
        if job.error:
            detail = f"{job.error.type}: {job.error.message}"
        elif job.state is State.RUNNING and job.progress:
            detail = f"page {job.progress.done:g} of {job.progress.total:g}"
        table.add_row(name, str(job.priority), _state(job.state), str(job.attempt), Text(detail))
    return table


def _findings(statuses: dict[str, JobStatus]) -> dict[str, bool]:
    """Returns the sentences of the summary, each with whether it is as expected."""
    order = sorted(_MAILS, key=lambda kind: str(statuses[kind].started_at))
    payment, thumbnail = statuses["payment"], statuses["thumbnail"]
    waits = [
        f"{(later.started_at - earlier.finished_at).total_seconds():.1f} s"
        for earlier, later in itertools.pairwise(payment.attempts)
        if later.started_at and earlier.finished_at
    ]
    priority = f"Priority: the mails were submitted lowest first, and ran as: {', '.join(order)}."
    retry = (
        f"Retry: the payment {payment.state} at attempt {payment.attempt}, "
        f"after waits of {' and '.join(waits)}."
    )
    dead_letter = (
        f"Dead letter: the thumbnail {thumbnail.state} after {len(thumbnail.attempts)} attempts, "
        "and was recorded with its traceback."
    )
    return {
        priority: order == list(reversed(_MAILS)),
        retry: payment.state is State.SUCCEEDED,
        dead_letter: bool(thumbnail.error and thumbnail.error.traceback),
    }


def _summarise(findings: dict[str, bool], console: Console) -> bool:
    console.print("" if console.is_terminal else "\n")
    for finding, is_right in findings.items():
        console.print(Text.assemble(("✓ ", "green") if is_right else ("✗ ", "red"), finding))
    console.print("\nNext: write an app as in the README, and run `broker-sched dev tasks:app`.")
    return all(findings.values())
