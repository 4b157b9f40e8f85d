"""Hides what looks like a secret when a stored job is read."""

import re
from typing import Any

from broker_sched.model.outcome import Error

MASK = "***"

_NAMES = (
    r"passw(?:or)?d|passphrase|secret|token(?!s|iz)|authorization|cookie|credential|signature"
    r"|(?:api|access|private)[-_]?key"
)
_SECRET_NAME = re.compile(_NAMES, re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^\s:/]{0,255}:)[^\s/]{1,1000}@")
_URL_PARAMETER = re.compile(r"([?&]([\w.%\[\]-]{1,100})=)[^\s&#'\"]+")
_CREDENTIALS = re.compile(r"\s*(?:[\w-]*authorization:\s*)?(?:bearer|basic) +\S+\s*", re.IGNORECASE)


def is_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def mask_urls(text: str) -> str:
    """Hides the passwords and secret parameters of the URLs in a text."""
    if "://" not in text:
        return text
    text = _URL_PASSWORD.sub(rf"\1{MASK}@", text)
    return _URL_PARAMETER.sub(lambda m: m[1] + MASK if is_secret(m[2]) else m[0], text)


def mask(value: Any) -> Any:
    """A copy of JSON data with `***` for what looks like a secret, as a status shows it."""
    if isinstance(value, dict):
        return {k: MASK if is_secret(k) else mask(v) for k, v in value.items()}
    if isinstance(value, list):
        return [mask(item) for item in value]
    if isinstance(value, str):
        return MASK if len(value) > 15 and _CREDENTIALS.fullmatch(value) else mask_urls(value)
    return value


def masked(error: Error) -> Error:
    """The error with the URLs in its message and traceback masked."""
    trace = error.traceback and mask_urls(error.traceback)
    return Error(error.type, mask_urls(error.message), trace)
