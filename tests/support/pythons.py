"""Prints the path of a Python from conda-forge, which it downloads once: `pythons 3.14`."""

import sys

from broker_sched.local.install import installed

if __name__ == "__main__":
    print(installed("Python", "python", sys.argv[1]) / "bin/python")
