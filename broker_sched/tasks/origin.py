"""Tells a definition that is run again, as in a notebook or by a reload, from a second one."""

import sys
from types import CodeType, FrameType
from typing import NamedTuple


class Origin(NamedTuple):
    """The top-level code, of a module or a notebook's cell, that is making a definition."""

    module: str | None
    code: CodeType | None

    @classmethod
    def here(cls) -> "Origin":
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return cls(frame.f_globals.get("__name__"), frame.f_code) if frame else cls(None, None)

    def repeats(self, earlier: "Origin") -> bool:
        """Whether this is a new run of the same module, also if it was a script the first time."""
        if self.code is None or earlier.code is None or self.code is earlier.code:
            return False
        return self.module == earlier.module or self.code.co_filename == earlier.code.co_filename
