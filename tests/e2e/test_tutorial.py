"""Follows the tutorial in an empty folder, with its own files and commands and a private broker.

The `sh` blocks are left out: they install the package, and start Jaeger with Docker.
"""

import os
import re
import shlex
import signal
import sys
from collections import Counter
from pathlib import Path

from tests.support.lab import ROOT, until
from tests.support.otlp import Collector

WORKER_IS_READY = "slots, queues default"


def shows(output, expected):
    """Whether the output has the expected lines in order. `...` stands for any text."""
    lines = (" ".join(line.split()) for line in output.splitlines())
    for wanted in expected.splitlines():
        wanted = " ".join(wanted.split())
        if wanted in ("", "..."):
            continue
        pattern = ".+".join(map(re.escape, wanted.split("...")))
        if not any(re.fullmatch(pattern, line) for line in lines):
            return False
    return True


class Reader:
    """Does what the page says, with `dev` in one terminal and all else in another."""

    def __init__(self, lab, collector):
        self._lab = lab
        self._collector = collector
        self._dev = None
        self.last_output = ""

    def save(self, code):
        """Adds the code to the file that its first line names, and waits for the reload."""
        starts = self._dev.output.count(WORKER_IS_READY) if self._dev else 0
        with (self._lab.folder / re.match(r"# (\w+\.py)", code)[1]).open("a") as file:
            file.write(code)
        if self._dev:
            self._dev.says(WORKER_IS_READY, times=starts + 1)

    def enter(self, command, expected):
        if "broker-sched dev" in command:
            self._restart_dev(command)
            output = self._dev.output
            assert shows(output, expected.replace(":8081", ":...")), output
        elif assignment := re.fullmatch(r"(\w+)=\$\((.*)\)", command):
            self._lab.variables[assignment[1]] = self._run(assignment[2]).strip()
        elif command.endswith(" list"):  # The page tells the reader to wait a second for these.
            until(lambda: shows(self._run(command), expected))
        else:
            assert shows(self._run(command), expected), self.last_output

    def _run(self, command):
        done = self._lab.run("sh", "-c", command)
        assert done.returncode == 0, done.stderr
        self.last_output = done.stderr + done.stdout
        return self.last_output

    def _restart_dev(self, command):
        if self._dev:
            assert self._dev.stop(signal.SIGINT) == 0
        command = command.replace("http://localhost:4318", self._collector.url)
        variables, _, arguments = command.partition("broker-sched ")
        self._lab.variables |= dict(pair.split("=") for pair in variables.split())
        self._dev = self._lab.start(*shlex.split(arguments)).says(WORKER_IS_READY)


def test_the_tutorial_does_what_it_shows(lab):
    lab.settings |= {"url": None, "namespace": None, "database_url": None, "http_port": 0}
    lab.variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    lab.variables["OTEL_BSP_SCHEDULE_DELAY"] = "50"
    collector = lab.enter_context(Collector())
    reader = Reader(lab, collector)

    page = (ROOT / "docs/tutorial.md").read_text()
    for language, block in re.findall(r"```(python|console)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            reader.save(block)
            continue
        for entry in re.split(r"(?m)^\$ ", block)[1:]:
            command, _, expected = entry.partition("\n")
            reader.enter(command, expected)

    trace_id = re.search(r"(?m)^trace +(\w+)", reader.last_output)[1]
    spans = collector.trace(trace_id, 13)
    assert Counter(span.name for span in spans) == {
        "run report": 1,
        "process default": 6,
        "sales.fetch [amounts]": 5,
        "sales.add_up [total]": 1,
    }
    failed = [span for span in spans if span.name == "process default" and span.has_failed]
    assert len(failed) == 2
    assert all("exception.stacktrace" in span.events["exception"] for span in failed)
