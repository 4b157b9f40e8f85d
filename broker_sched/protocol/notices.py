"""What all workers are told: cancels, pauses, and which suspects began to run alone."""

import msgspec

JOB, RUN, QUEUE, MARKER, ALONE = "job", "run", "queue", "marker", "alone"
STRETCH = "stretch"
CANCEL_STRETCH, STOP_STRETCH = 1, 2
"""The versions of a notice to a stretch: its job is cancelled, or another has taken the journal."""

KEPT_SECONDS = 3600
"""How long the stream keeps a notice at least. Servers repeat those that still matter."""


class Notice(msgspec.Struct, omit_defaults=True, gc=False):
    kind: str
    """`job` and `run` cancel, `queue` pauses or resumes, and `alone` says that a suspect started.

    A worker publishes a `marker` to learn when it has read the stream to its end.
    """
    name: str
    version: int = 1
    """A cancel covers generations up to this. Of a queue's notices, the highest counts."""
    is_on: bool = True


class Notices(msgspec.Struct):
    notices: list[Notice]
    v: int = 1
    made_at: float | None = None
    """By the server's clock. The stream may keep a notice far longer than it holds."""
