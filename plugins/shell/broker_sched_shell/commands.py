"""A declared command line, and how a job's arguments fill its gaps."""

import inspect
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from broker_sched import ConfigError, GiveUp

Word = str | os.PathLike[str]


@dataclass(frozen=True)
class Arg:
    """A gap that the job's argument of this name fills, as one word."""

    name: str
    _: KW_ONLY
    many: bool = False
    """It takes a list, and gives a word for each item."""
    allow_dash: bool = False
    """It may start with "-", which lets a job pass options to the program."""


@dataclass(frozen=True)
class Command:
    argv: Sequence[str | Arg]
    stdin: str | None
    cwd: Word | None
    env: Mapping[str, str]
    ok_codes: frozenset[int]
    give_up_codes: frozenset[int]
    max_output: int
    signature: inspect.Signature

    def fill(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[str], bytes]:
        """The argv and the input. No message quotes a value, which may be a secret."""
        try:
            values = self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise GiveUp(f"the command takes {self.signature}: {error}") from None
        argv: list[str] = []
        for part in self.argv:
            argv += [part] if isinstance(part, str) else _words(part, values[part.name])
        return argv, _text(self.stdin, values[self.stdin]).encode() if self.stdin else b""


def command(
    program: Word,
    /,
    *words: Word | Arg,
    stdin: Arg | None = None,
    cwd: Word | None = None,
    env: Mapping[str, str] = {},
    ok_codes: Collection[int] = (0,),
    give_up_codes: Collection[int] = (),
    max_output: int = 64 * 1024,
) -> dict[str, Any]:
    """The `executor_options` of a shell task."""
    if not isinstance(program, str | os.PathLike) or not program:
        raise ConfigError('a command starts with a fixed program, as in command("ls", "-l")')
    if isinstance(program, str) and " " in program and "/" not in program.split(" ")[0]:
        raise ConfigError(f"give each word by itself, as in command{tuple(program.split())}")
    for word in words:
        if not isinstance(word, str | os.PathLike | Arg):
            raise ConfigError(f"a command's word is text, a path or an Arg, not {word!r}")
    if not isinstance(stdin, Arg | None):
        raise ConfigError('stdin names an argument of the job, as in stdin=Arg("text")')
    if not all(isinstance(text, str) for text in (*env, *env.values())):
        raise ConfigError("the names and values in env must be text")
    if type(max_output) is not int or max_output < 0:
        raise ConfigError(f"max_output must be a number of bytes, not {max_output!r}")
    argv = [word if isinstance(word, Arg) else os.fspath(word) for word in (program, *words)]
    codes = _codes("ok_codes", ok_codes), _codes("give_up_codes", give_up_codes)
    signature = _signature([gap for gap in (*argv, stdin) if isinstance(gap, Arg)])
    input_name = stdin.name if stdin else None
    return {"command": Command(argv, input_name, cwd, dict(env), *codes, max_output, signature)}


def _codes(name: str, codes: Collection[int]) -> frozenset[int]:
    if not isinstance(codes, Collection) or not all(type(code) is int for code in codes):
        raise ConfigError(f"{name} must be a list of exit codes, not {codes!r}")
    return frozenset(codes)


def _signature(gaps: list[Arg]) -> inspect.Signature:
    names, kind = dict.fromkeys(gap.name for gap in gaps), inspect.Parameter.POSITIONAL_OR_KEYWORD
    try:
        return inspect.Signature([inspect.Parameter(name, kind) for name in names])
    except (ValueError, TypeError, IndexError):
        raise ConfigError(f"an Arg is named like a Python parameter: {list(names)}") from None


def _words(gap: Arg, value: Any) -> list[str]:
    if gap.many and not isinstance(value, list | tuple):
        raise GiveUp(f"argument {gap.name!r} must be a list, not {type(value).__name__}")
    words = [_text(gap.name, item) for item in (value if gap.many else [value])]
    if any("\0" in word for word in words):
        raise GiveUp(f"argument {gap.name!r} has a NUL character, which no program can take")
    if not gap.allow_dash and any(word.startswith("-") for word in words):
        raise GiveUp(
            f'argument {gap.name!r} starts with "-", so the program could take it for an option; '
            "if that is safe, declare it with allow_dash=True"
        )
    return words


def _text(name: str, value: Any) -> str:
    if value is None or isinstance(value, bool | bytes | list | tuple | set | dict):
        raise GiveUp(f"argument {name!r} must be text or a number, not {type(value).__name__}")
    return str(value)
