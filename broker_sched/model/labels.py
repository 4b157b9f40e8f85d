"""Labels: the entries of a job's `meta` in the form in which a filter finds them.

A label is a hash, so that it has a fixed size, holds no secret, and needs no escaping in a pattern.
Labels are stored, so their form may not change.
"""

import hashlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from broker_sched.model import codec
from broker_sched.model.masking import mask

MOST_LABELS = 100


class _OnlyMeta(msgspec.Struct):
    meta: dict[str, Any] | None = None


_read_meta = msgspec.json.Decoder(_OnlyMeta).decode


def label(name: str, value: str | int) -> str:
    """The number 17 and the text "17" have the same label, since a URL cannot tell them apart."""
    text = value if isinstance(value, str) else codec.encode(value).decode()
    return hashlib.blake2b(codec.encode([name, text]), digest_size=10).hexdigest()


def labels_of(meta: Mapping[str, Any] | None) -> str | None:
    """The labels of the entries that are text, whole numbers or booleans, between spaces."""
    if not meta:
        return None
    found = (label(name, value) for name, value in meta.items() if isinstance(value, str | int))
    return " ".join(itertools.islice(found, MOST_LABELS)) or None


def labels_in(body: bytes) -> str | None:
    """The labels of a message's body, which need not be a valid job."""
    if b'"meta"' not in body:
        return None
    try:
        return labels_of(_read_meta(codec.without_bom(body)).meta)
    except (ValueError, RecursionError):
        return None


def check_filter(meta: Mapping[str, str | int]) -> None:
    """Refuses what a status would mask, or a filter could be used to guess it."""
    for name, value in meta.items():
        if mask({name: value}) != {name: value}:
            raise ValueError(f"the meta entry {name[:100]!r} looks like a secret, so it is hidden")


def _read_entry(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise ValueError("a filter on meta is NAME=VALUE, like tenant=17")
    return name.strip(), value.strip()


def read_entries(texts: Iterable[str]) -> dict[str, str]:
    """Reads a filter whose entries are typed as NAME=VALUE."""
    entries: dict[str, str] = {}
    for name, value in map(_read_entry, texts):
        if entries.setdefault(name, value) != value:
            raise ValueError(f"no job has two values for the meta entry {name[:100]!r}")
    return entries
