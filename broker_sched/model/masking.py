"""Hides what looks like a secret when a stored job is read."""

import re
from typing import Any

MASK = "***"

_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|token(?!s|iz)|authorization|cookie|credential"
    r"|(api|access|private)[-_]?key",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,255}:)[^\s/]{1,1000}@")


def mask_urls(text: str) -> str:
    return _URL_PASSWORD.sub(rf"\1{MASK}@", text) if "://" in text else text


def mask(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: MASK if _SECRET_NAME.search(k) else mask(v) for k, v in value.items()}
    if isinstance(value, list):
        return [mask(item) for item in value]
    return mask_urls(value) if isinstance(value, str) else value
