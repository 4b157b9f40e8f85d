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
from tests.support import network
from tests.support.cluster import cluster
from tests.support.hosted_cluster import hosted_cluster
from tests.support.lab import RABBITMQ, Lab
from tests.support.postgres import Postgres

_KINDS = {"node": injectors.ON_A_NODE, "cluster": injectors.ON_A_CLUSTER}
_NAMES = sorted({kind.__name__ for kinds in _KINDS.values() for kind in kinds})


def _kinds(setup, names):
    kinds = [kind for kind in _KINDS[setup] if not names or kind.__name__ in names]
    if injectors.partition_cluster in kinds and (reason := network.why_no_hosts()):
        print(f"partition_cluster is left out, as no network namespace can be made: {reason}")
        kinds.remove(injectors.partition_cluster)
    return kinds


def _deploy(stack, setup, folder, kinds):
    if setup == "node":
        nodes, postgres = [stack.enter_context(LocalBroker(folder, RABBITMQ))], None
    else:
        three_nodes = hosted_cluster if injectors.partition_cluster in kinds else cluster
        nodes = stack.enter_context(three_nodes(folder, RABBITMQ))
        postgres = stack.enter_context(Postgres())
    return Deployment(stack.enter_context(Lab(nodes[0].url, folder)), nodes, postgres)


@click.command()
@click.option("--jobs", default=100_000, help="The least number of jobs, for both halves together.")
@click.option("--faults", default=54, help="The number of faults, for both halves together.")
@click.option("--seed", default=1)
@click.option("--only", type=click.Choice(list(_KINDS)), help="Run one half alone.")
@click.option(
    "--fault",
    "names",
    type=click.Choice(_NAMES),
    multiple=True,
    help="Cause only this kind of fault. It can be repeated.",
)
@click.option(
    "--retries/--no-retries",
    default=True,
    help="Whether some jobs fail and retry. A lost retry takes ten minutes to be found.",
)
def main(jobs, faults, seed, only, names, retries):
    halves = {setup: _kinds(setup, names) for setup in ([only] if only else _KINDS)}
    if not any(halves.values()):
        raise click.UsageError("none of these faults can be caused in this set-up")
    for setup, kinds in halves.items():
        if not kinds:
            continue
        folder = Path(tempfile.mkdtemp(prefix="broker-sched-faults-"))
        print(f"\n== {setup}, seed {seed}; the logs are in {folder} until it passes", flush=True)
        with contextlib.ExitStack() as stack:
            deployment = _deploy(stack, setup, folder, kinds)
            chosen = injectors.shuffled(kinds, Random(seed), faults // 2)
            verdict = scenario.run(deployment, chosen, jobs=jobs // 2, seed=seed, retries=retries)
            with contextlib.redirect_stdout(io.StringIO()):  # A lab prints its logs.
                stack.close()
        for figure, value in verdict.figures.items():
            print(f"{value:>9,} {figure}")
        for breach, examples in verdict.breaches.items():
            print(f"{len(examples):>9,} BROKEN: {breach}, such as {examples[:5]}")
        if verdict.breaches:
            sys.exit(1)
        print("Every check holds.")
        shutil.rmtree(folder)


main()
