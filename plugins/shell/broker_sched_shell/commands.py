"""A declared command line, and how a job's arguments fill its placeholders."""

import inspect
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from broker_sched import ConfigError, GiveUp

Word = str | os.PathLike[str]


@dataclass(frozen=True)
class Arg:
    """A placeholder that the job's argument of this name fills, as one word of the command."""

    name: str
    _: KW_ONLY
    many: bool = False
    """Whether the argument is a list, which gives one word for each item."""
    allow_dash: bool = False
    """Whether the argument may start with "-", which lets a job pass options to the program."""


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
        """Returns a job's argv and standard input. No error quotes a value, which may be secret."""
        try:
            values = self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise GiveUp(f"the command takes {self.signature}: {error}") from None
        argv: list[str] = []
        for part in self.argv:
            argv += [part] if isinstance(part, str) else _words(part, values[part.name])
        stdin = _text(self.stdin, values[self.stdin]) if self.stdin else ""
        return argv, stdin.encode()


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
    """Declares a command line, and returns it as the `executor_options` of a shell task."""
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
    declared = Command(
        argv=argv,
        stdin=stdin.name if stdin else None,
        cwd=cwd,
        env=dict(env),
        ok_codes=_codes("ok_codes", ok_codes),
        give_up_codes=_codes("give_up_codes", give_up_codes),
        max_output=max_output,
        signature=_signature([part for part in (*argv, stdin) if isinstance(part, Arg)]),
    )
    return {"command": declared}


def _codes(name: str, codes: Collection[int]) -> frozenset[int]:
    if not isinstance(codes, Collection) or not all(type(code) is int for code in codes):
        raise ConfigError(f"{name} must be a list of exit codes, not {codes!r}")
    return frozenset(codes)


def _signature(placeholders: list[Arg]) -> inspect.Signature:
    names = dict.fromkeys(arg.name for arg in placeholders)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    try:
        return inspect.Signature([inspect.Parameter(name, kind) for name in names])
    except (ValueError, TypeError, IndexError):
        raise ConfigError(f"an Arg is named like a Python parameter: {list(names)}") from None


def _words(arg: Arg, value: Any) -> list[str]:
    if arg.many and not isinstance(value, list | tuple):
        raise GiveUp(f"argument {arg.name!r} must be a list, not {type(value).__name__}")
    words = [_text(arg.name, item) for item in (value if arg.many else [value])]
    if any("\0" in word for word in words):
        raise GiveUp(f"argument {arg.name!r} has a NUL character, which no program can take")
    if not arg.allow_dash and any(word.startswith("-") for word in words):
        raise GiveUp(
            f'argument {arg.name!r} starts with "-", so the program could take it for an option; '
            "if that is safe, declare it with allow_dash=True"
        )
    return words


def _text(name: str, value: Any) -> str:
    if value is None or isinstance(value, bool | bytes | list | tuple | set | dict):
        raise GiveUp(f"argument {name!r} must be text or a number, not {type(value).__name__}")
    return str(value)
