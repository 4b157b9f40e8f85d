"""The templates' filters, which format values for a page."""

import json
import time
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from markupsafe import Markup

from broker_sched.model.masking import mask

_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))
_LONGEST_DATA = 20_000


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, size in _UNITS:
        if seconds >= size:
            return f"{seconds / size:.1f}".removesuffix(".0") + f" {unit}"
    decimals = 0 if seconds >= 0.01 else 1
    return f"{max(seconds, 0) * 1000:.{decimals}f} ms"


def period(seconds: float) -> str:
    """A duration that somebody has chosen, exactly and as a form takes it: "1 d 1 h"."""
    left, parts = round(seconds * 1000), []
    for unit, size in (*_UNITS, ("ms", 0.001)):
        count, left = divmod(left, round(size * 1000))
        parts += [f"{count} {unit}"] if count else []
    return " ".join(parts) or "0 s"


def when(moment: datetime | None) -> Markup:
    if moment is None:
        return Markup("-")
    tag = Markup('<time datetime="{}" title="{}">{}</time>')
    return tag.format(moment.isoformat(), exact(moment), _relative(moment))


def _relative(moment: datetime) -> str:
    age = time.time() - moment.timestamp()
    for unit, size in _UNITS:
        if abs(age) >= size:
            span = f"{abs(age) // size:,.0f} {unit}"
            return f"{span} ago" if age > 0 else f"in {span}"
    return "now"


def exact(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S %Z}"


def took(subject: Any, since: str = "started_at") -> str:
    began, ended = getattr(subject, since), subject.finished_at
    return duration((ended - began).total_seconds() if began and ended else None)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}"


def amount(value: float) -> str:
    return f"{value:,.15g}"


def shortened(name: str, length: int) -> str:
    """Cuts out the middle, since names that begin alike mostly differ at the end."""
    head = (length - 1) * 2 // 5
    return name if len(name) <= length else f"{name[:head]}…{name[head + 1 - length :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def data(value: Any) -> str:
    value = mask(value)  # A status masks no result, since programs read that.
    text = json.dumps(value, ensure_ascii=False)
    if 80 < len(text) <= _LONGEST_DATA:
        text = json.dumps(value, ensure_ascii=False, indent=2)
    rest = len(text) - _LONGEST_DATA
    return text if rest <= 0 else f"{text[:_LONGEST_DATA]}\n… the API has {rest:,} more characters"


def url(path: str, given: dict[str, Any] | None = None, /, **more: Any) -> str:
    """An address from the dashboard's root. Empty parameters are left out."""
    query = {name: value for name, value in ((given or {}) | more).items() if value}
    return f"{path}?{urlencode(query, doseq=True)}" if query else path
