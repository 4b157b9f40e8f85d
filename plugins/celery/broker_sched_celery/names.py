"""Celery allows any text as a name. These are the names under which broker-sched knows them."""

import hashlib
import re

_UNFIT = re.compile(r"^[^A-Za-z0-9_]|[^A-Za-z0-9_.:-]")
_LONGEST = 70
"""That of a schedule. Queues and limits may have longer ones."""


def our_name(name: str) -> str:
    """The name itself if it fits. Else a readable part of it, and a hash that keeps it unique."""
    if 0 < len(name) <= _LONGEST and not _UNFIT.search(name):
        return name
    digest = hashlib.blake2b(name.encode(errors="replace"), digest_size=4).hexdigest()
    return f"{_UNFIT.sub('_', name)[: _LONGEST - 9] or '_'}-{digest}"
