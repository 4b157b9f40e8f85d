"""Child processes that are spawned afresh and die with their parent."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import NoReturn

_PR_SET_PDEATHSIG = 1


def spawn(module: str, *args: str, pass_fds: Sequence[int] = ()) -> subprocess.Popen[bytes]:
    """Starts a child process that runs a module, which must call `die_with_parent`.

    Call it from a thread that lasts: Linux ties the child's life to that thread. The child has
    its own session, so that Ctrl-C reaches the parent alone.
    """
    # -P: a user's file called random.py must not replace the module that we import.
    command = [sys.executable, "-P", "-m", module, str(os.getpid()), *args]
    return subprocess.Popen(command, pass_fds=pass_fds, start_new_session=True)


def die_with_parent() -> list[str]:
    """Makes this process die when its parent does. Returns the arguments given to `spawn`."""
    parent = int(sys.argv[1])
    if sys.platform == "linux":
        # The kernel sends the signal, so this works even while a C call holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=_poll_parent, args=(parent,), daemon=True).start()
    return sys.argv[2:]


def _poll_parent(parent: int) -> NoReturn:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kills a spawned child and whatever it started."""
    try:
        os.killpg(process.pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):  # macOS says the latter for a group of zombies.
        return


def interrupt_on_any_stop_signal() -> None:
    """Makes SIGTERM and SIGHUP raise `KeyboardInterrupt`, so that they clean up as Ctrl-C does."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
            signal.signal(number, signal.default_int_handler)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
