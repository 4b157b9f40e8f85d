"""Words for the outcomes of a change to many jobs that are not simply what its verb says."""

from collections.abc import Mapping

CAVEATS = {
    "pending": "In the broker, for workers to drop: {:,}.",
    "already_started": "Running, and told to stop: {:,}. A task on a thread may still finish.",
    "expired": "Past their expiry, and so not run: {:,}.",
}


def caveats(outcomes: Mapping[str, int]) -> list[str]:
    """A sentence for each such outcome, with its count."""
    return [CAVEATS[name].format(n) for name, n in sorted(outcomes.items()) if name in CAVEATS]
