"""Spares the tests' processes from measuring coverage while they import other packages."""

import builtins
import sys


def _untraced(name, globals=None, locals=None, fromlist=(), level=0, load=builtins.__import__):
    if level or name in sys.modules or name.startswith("broker_sched") or not sys.gettrace():
        return load(name, globals, locals, fromlist, level)
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        return load(name, globals, locals, fromlist, level)
    finally:
        sys.settrace(tracer)


if sys.gettrace():
    builtins.__import__ = _untraced
