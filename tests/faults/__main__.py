"""`make faults`. Half of the run is on one node and SQLite, and half on three and PostgreSQL."""

import contextlib
import io
import shutil
import sys
import tempfile
from pathlib import Path
from random import Random

import click

from broker_sched.local.broker import LocalBroker
from tests.faults import injectors, scenario
from tests.faults.deployment import Deployment
from tests.support.cluster import cluster
from tests.support.lab import RABBITMQ, Lab
from tests.support.postgres import Postgres


def _one_node(stack, folder):
    return [stack.enter_context(LocalBroker(folder, RABBITMQ))], None


def _three_nodes(stack, folder):
    return stack.enter_context(cluster(folder, RABBITMQ)), stack.enter_context(Postgres())


_SETUPS = {"node": _one_node, "cluster": _three_nodes}


@click.command()
@click.option("--jobs", default=100_000)
@click.option("--faults", default=54)
@click.option("--seed", default=1)
@click.option("--only", type=click.Choice(list(_SETUPS)), help="Run one half alone.")
def main(jobs, faults, seed, only):
    for name in [only] if only else _SETUPS:
        folder = Path(tempfile.mkdtemp(prefix="broker-sched-faults-"))
        print(f"\n== {name}, seed {seed}; the logs are in {folder} until it passes", flush=True)
        with contextlib.ExitStack() as stack:
            nodes, postgres = _SETUPS[name](stack, folder)
            deployment = Deployment(stack.enter_context(Lab(nodes[0].url, folder)), nodes, postgres)
            chosen = injectors.shuffled(deployment, Random(seed), faults // 2)
            verdict = scenario.run(deployment, chosen, jobs=jobs // 2, seed=seed)
            with contextlib.redirect_stdout(io.StringIO()):  # A lab prints its logs.
                stack.close()
        for figure, value in verdict.figures.items():
            print(f"{value:>9,} {figure}")
        for breach, examples in verdict.breaches.items():
            print(f"{len(examples):>9,} BROKEN: {breach}, such as {examples[:5]}")
        if verdict.breaches:
            sys.exit(1)
        print("None is lost, and every check holds.")
        shutil.rmtree(folder)


main()
