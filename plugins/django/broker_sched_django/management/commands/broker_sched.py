"""`manage.py broker_sched`."""

import argparse
import contextlib
import os
import runpy
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.db import DEFAULT_DB_ALIAS

from broker_sched import ConfigError
from broker_sched_django import conf, outbox, startup

_TAKING_THE_APP = (["worker"], ["server"], ["dev"], ["setup"], ["plugins"], ["schedules", "sync"])
_OWN_FLAGS = ("--skip-checks", "--traceback", "--no-color", "--force-color")
_OWN_OPTIONS = ("--settings", "--pythonpath", "--database", "--verbosity", "-v")


class Command(BaseCommand):
    help = (
        "Runs a broker-sched command with this project's settings, tasks and database, such as "
        "`worker`, `server`, `dev`, `outbox relay` or `jobs list`. With none, it lists them."
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--database",
            default=DEFAULT_DB_ALIAS,
            help='The database of the `outbox` commands. The default is "default".',
        )
        parser.add_argument(
            "args", nargs=argparse.REMAINDER, metavar="COMMAND", help="With its own options."
        )

    def run_from_argv(self, argv: list[str]) -> None:
        super().run_from_argv([*argv[:2], *_own_options_first(argv[2:])])

    def handle(self, *args: str, database: str, **_: Any) -> None:
        try:
            variables = conf.variables() | startup.variables()
            if args[:1] == ("outbox",):
                variables |= outbox.variables(database)
        except ConfigError as error:
            raise CommandError(str(error)) from None
        with _environment(variables), self._redirected():
            code = _run(_with_app(list(args)) or ["--help"])
        if code:
            raise CommandError(f"broker-sched exited with code {code}", returncode=code)

    def execute(self, *args: str, **options: Any) -> Any:
        self._streams = options.get("stdout"), options.get("stderr")
        return super().execute(*args, **options)

    @contextlib.contextmanager
    def _redirected(self) -> Iterator[None]:
        """Sends the output to the streams that `call_command` was given."""
        stdout, stderr = self._streams
        with (
            contextlib.redirect_stdout(stdout or sys.stdout),
            contextlib.redirect_stderr(stderr or sys.stderr),
        ):
            yield


def _own_options_first(args: Sequence[str]) -> list[str]:
    """Lets Django's options stand anywhere, though all after the command's name is passed on."""
    own: list[str] = []
    others: list[str] = []
    for arg in (rest := iter(args)):
        if arg == "--":
            others += [arg, *rest]
        elif arg in _OWN_OPTIONS:
            own += [arg, next(rest, "")]
        elif arg in _OWN_FLAGS or arg.partition("=")[0] in _OWN_OPTIONS:
            own.append(arg)
        else:
            others.append(arg)
    return own + others


def _with_app(args: list[str]) -> list[str]:
    for words in _TAKING_THE_APP:
        if args[: len(words)] == words:
            return [*words, conf.APP, *args[len(words) :]]
    return args


def _run(args: list[str]) -> int:
    """Runs the command in this process, so that it gets signals and has Django's LOGGING."""
    argv, sys.argv = sys.argv, ["broker-sched", *args]
    try:
        runpy.run_module("broker_sched", run_name="__main__")
    except SystemExit as stop:
        return int(stop.code or 0)
    finally:
        sys.argv = argv
    return 0


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
