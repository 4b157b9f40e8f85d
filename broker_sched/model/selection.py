"""The jobs that a dry run has counted, as a text that the caller hands back to change just those.

No server keeps anything for it, so any server can take it, at any later time.
"""

import base64
import itertools
import zlib
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

from broker_sched.model.errors import RequestFailed

MOST_SELECTED = 1_000_000

_LARGEST_UNPACKED = 10 * MOST_SELECTED
_Gap = Annotated[int, msgspec.Meta(ge=1, le=2**42)]
_read = msgspec.msgpack.Decoder(
    tuple[float, Annotated[list[_Gap], msgspec.Meta(max_length=MOST_SELECTED)]]
).decode


class Selection(NamedTuple):
    seqs: Sequence[int]
    """In ascending order."""
    submitted_by: float
    """The latest submit among them. SQLite may give a removed job's `seq` to a newer job."""

    def as_text(self) -> str:
        gaps = [seq - before for before, seq in itertools.pairwise([0, *self.seqs])]
        packed = zlib.compress(msgspec.msgpack.encode([self.submitted_by, gaps]))
        return f"{len(self.seqs)}.{base64.urlsafe_b64encode(packed).decode()}"


def size_of(text: str) -> int:
    """How many jobs a selection has, without unpacking it. `read_selection` checks that number."""
    return int(text.partition(".")[0])


def read_selection(text: str) -> Selection:
    try:
        packed = base64.urlsafe_b64decode(text.partition(".")[2])
        submitted_by, gaps = _read(zlib.decompressobj().decompress(packed, _LARGEST_UNPACKED))
        if len(gaps) != size_of(text):
            raise ValueError
    except (ValueError, zlib.error):
        raise RequestFailed("that is no dry run's selection - at `$.selection`") from None
    return Selection(list(itertools.accumulate(gaps)), submitted_by)
