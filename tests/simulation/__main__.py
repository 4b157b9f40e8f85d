"""`python -m tests.simulation FIRST LAST [--postgres]` plays the histories with those seeds."""

import argparse
import contextlib
import logging
import sys
import tempfile

from tests.simulation.history import History
from tests.simulation.servers import Servers
from tests.support.postgres import Postgres

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("first", type=int)
parser.add_argument("last", type=int)
parser.add_argument("--postgres", action="store_true", help="two engines at once, on PostgreSQL")
given = parser.parse_args()
logging.getLogger("broker_sched.jobs").disabled = True

failed = 0
with contextlib.ExitStack() as stack:
    url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/jobs.db"
    if given.postgres:
        url = stack.enter_context(Postgres()).new_database()
    servers = stack.enter_context(Servers(url))
    for seed in range(given.first, given.last + 1):
        try:
            History(servers, seed).play()
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:300]}", flush=True)
print(f"{given.last - given.first + 1:,} histories, {failed:,} failed")
sys.exit(bool(failed))
