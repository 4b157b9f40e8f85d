import os
import subprocess
import sys

from tests.support.lab import ROOT

PROGRAM = """
from typing import assert_type
from broker_sched import App, Priority

app = App()

@app.task(priority=Priority.HIGH)
def send(to: str, subject: str = "") -> int:
    return 1

@app.task
async def fetch(url: str) -> bytes:
    return b""

async def main() -> None:
    assert_type(send("a"), int)
    assert_type(await fetch("a"), bytes)
    assert_type(send.options(queue="mail").submit("a", subject="b").result(), int)
    assert_type(await (await fetch.submit_async("a")).result(), bytes)
    send.submit(1)  # wrong
    send.prepare("a", sbject="b")  # wrong
    send.options(priorty=1)  # wrong
"""


def test_mypy_checks_arguments_and_results():
    cache = f"--cache-dir={ROOT / '.mypy_cache'}"
    # A process of its own, and the options of `make lint`, whose cache it can then use.
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", cache, "-c", PROGRAM]
    env = {name: value for name, value in os.environ.items() if "COVERAGE" not in name}
    report = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = [n for n, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line]
    assert [int(line.split(":")[1]) for line in report.splitlines() if ": error" in line] == wrong
