"""An app for a server whose clock a test can shift, by a file with the seconds to add.

The variable CLOCK_AHEAD gives the file's first content. The app replaces `time.time`, which is the
only wall clock that a server decides by.
"""

import os
import time
from pathlib import Path

from broker_sched import App

app = App()
_shift = os.open(Path(os.environ["LAB"], f"clock-{os.getpid()}"), os.O_RDWR | os.O_CREAT)
os.write(_shift, os.environ.get("CLOCK_AHEAD", "").encode())
time.time = lambda real=time.time: real() + float(os.pread(_shift, 32, 0) or 0)
