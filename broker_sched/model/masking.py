"""Hides what looks like a secret wherever data or text is shown."""

import re
from collections.abc import Iterator
from typing import Any

from broker_sched.model.outcome import Error

MASK = "***"
_PROBE = "731504826193"
"""It passes for any secret: a number, a password or a random token."""

_NAMES = (
    r"passw(?:or)?d|passphrase|secret|token(?!s|iz)|authorization|cookie|credential|signature"
    r"|(?:api|access|private)[-_]?key"
)
_SECRET_NAME = re.compile(_NAMES, re.IGNORECASE)
_URL_PASSWORD = re.compile(
    r"(://(?!\[[\da-fA-F]{0,4}:)[^\s:/]{0,255}:)(?!\d{1,5}\?[\w-]{1,100}=)"
    # A password may have a slash, unless what comes before that slash is a port.
    r"""(?:[^\s/]{1,1000}@|(?!\d{1,5}[/?#,;])(?:(?!://)[^\s@'"]){1,1000}+@(?:[^\s/]{0,1000}@)?)"""
)
_URL_PARAMETER = re.compile(r"([?&]([\w.%\[\]-]{1,100})=)[^\s&#'\"]+")
_BEFORE_COLON = rf"(?:{_NAMES})(?:s|[-_]?key)?:[ \t]++"
# A value with no quotes ends before white space, an escaped line break, or closing punctuation.
_BARE_VALUE = r"""(?:[^\s'"\\,;)}]|\\(?![nr'"])|[,;)}]++(?=[^\s'"]))++"""
_NO_TYPE_HINT = r"(?!(?:str|bytes|secretstr|optional|none|null)(?![^\s,)\[]))"
_END_OF_ENTRY = r"""(?=[ \t]*+(?:$|[\r\n\\'",;)}]|[\w-]{1,50}[:=]))"""
# These match lower-case text, and what follows their first group is hidden.
_SECRET_VALUES = [
    re.compile(pattern)
    for pattern in (
        # An entry of a dict or of JSON, and of JSON within a string.
        rf"""((?:{_NAMES})[\w-]{{0,50}}(["']) ?: ?\[?b?(["']))(?:\\.|(?!\3)[^\\\n])++""",
        rf"""((?:{_NAMES})[\w-]{{0,50}}\\": ?\\")(?:\\\\\\.|\\[^"]|[^"\\\n])++""",
        rf"""((?:{_NAMES})["']: ?)\d+""",
        # An option of a command, and an element of XML.
        rf"""((?<=--)(?:{_NAMES}) )[^\s'"-][^\s'"]*""",
        rf"""((?<=-)(?:{_NAMES})["'], ["'])[^'"\n-][^'"\n]*""",
        rf"((?<=[<:])(?:{_NAMES})>)[^<\n]{{1,1000}}+(?=</)",
        # An argument, a variable, or a part of a DSN or a form.
        rf"""((?:{_NAMES})[\w-]{{0,50}}(?:=| = )b?(["']))(?:\\.|(?!\2)[^\\\n])++""",
        rf"""((?:{_NAMES})(?!_count=)[\w-]{{0,50}}=)(?!b?["'])[^\s=&#;,)'"][^\s&#;,)'"]*""",
        # An entry of YAML or of a log line. A sentence may follow a colon too, as in "InvalidToken:
        # it has expired". So a value must be quoted, be a password, stand alone, or look random.
        rf"""({_BEFORE_COLON}b?(["']))(?![,)](?:\s|$))(?:\\.|(?!\2)[^\\\n])++""",
        rf"""((?<!invalid)(?=pass){_BEFORE_COLON}){_NO_TYPE_HINT}(?!b["']){_BARE_VALUE}""",
        rf"""((?<![a-z]){_BEFORE_COLON}){_NO_TYPE_HINT}(?!b["']){_BARE_VALUE}{_END_OF_ENTRY}""",
        rf"({_BEFORE_COLON})(?=[\w.~+/=-]{{8}})(?=[\w.~+/=-]{{0,50}}\d){_BARE_VALUE}",
        # A header.
        r"""((?:authorization|cookie): *)(?!\s)(?:="[^\s",][^\r\n"]*"|[^\r\n'"\\])++""",
        r"""(authorization(?:=|["'], ?b?["']))(?:bearer|basic|token) +[^\s&;,)'"]+""",
        r"""(\b(?:x-[\w-]{0,50}(?:token|key|secret)|api[-_]?key): *)[^\s'"\\]+""",
        r"(\bbearer +)(?=[\w.~+/=-]{0,50}\d|[\w.~+/=-]{20})[\w.~+/=-]+",
    )
]
# Each of those begins with one of these. A search for plain text is many times quicker.
_BEGINNINGS = [
    re.compile(word)
    for word in (
        *("pass", "secret", "token", "authorization", "cookie", "credential", "signature"),
        *("api", "access", "private", "x-", "bearer"),
    )
]
_CREDENTIALS = re.compile(r"\s*(?:[\w-]*authorization:\s*)?(?:bearer|basic) +\S+\s*", re.IGNORECASE)
# Such as "Basic configuration". Base64 mixes upper and lower case, as no word does.
_WORD = r"(?:[A-Z]?[a-z]++|[A-Z]++)"
_BASIC_PHRASE = re.compile(rf"\s*(?i:basic) +{_WORD}(?:[-_/](?:{_WORD}|\d{{1,4}}+))*+[.!?]?\s*")


def is_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def mask_text(text: str) -> str:
    """Hides the passwords in URLs, and the values that follow a secret's name."""
    if "://" in text:
        text = _URL_PASSWORD.sub(rf"\1{MASK}@", text)
        text = _URL_PARAMETER.sub(lambda m: m[1] + MASK if is_secret(m[2]) else m[0], text)
    parts: list[str] = []
    done = 0
    for start, end in sorted(_secret_spans(text)):
        if start > done:
            parts += text[done:start], MASK
        done = max(done, end)
    return "".join([*parts, text[done:]]) if parts else text


def _secret_spans(text: str) -> Iterator[tuple[int, int]]:
    lower = text.replace("İ", "I").lower()  # The one letter whose lower case is longer.
    starts = sorted(
        found.start()
        for word in _BEGINNINGS
        if word.pattern in lower
        for found in word.finditer(lower)
    )
    for pattern in _SECRET_VALUES if starts else ():
        done = 0
        for start in starts:
            if start >= done and (found := pattern.match(lower, start)):
                done = found.end()
                yield found.end(1), done


def mask(value: Any) -> Any:
    """A copy of JSON data with `***` for what looks like a secret, as a status shows it."""
    if isinstance(value, dict):
        return {k: MASK if is_secret(k) else mask(v) for k, v in value.items()}
    if isinstance(value, list):
        return [mask(item) for item in value]
    if isinstance(value, str):
        return MASK if _is_credentials(value) else mask_text(value)
    return value


def has_hidden_secret(value: Any) -> bool:
    """Whether JSON data has `***` where a secret would be masked, and not as ordinary text."""
    if isinstance(value, dict):
        return any(map(has_hidden_secret, value.values()))
    if isinstance(value, list):
        return any(map(has_hidden_secret, value))
    if not isinstance(value, str):
        return False
    probed = (value.replace(MASK, scheme + _PROBE) for scheme in ("", "basic "))
    return value == MASK or any(mask_text(t).count(_PROBE) < t.count(_PROBE) for t in probed)


def _is_credentials(value: str) -> bool:
    """Whether the whole value is that of an `Authorization` header."""
    return bool(
        len(value) > 15 and _CREDENTIALS.fullmatch(value) and not _BASIC_PHRASE.fullmatch(value)
    )


def masked(error: Error) -> Error:
    """The error with its message and traceback masked."""
    trace = error.traceback and mask_text(error.traceback)
    return Error(error.type, mask_text(error.message), trace)
