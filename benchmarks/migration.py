"""How long the migrations take on a store of release 0.1 with a million jobs."""

import asyncio
import tempfile
import time

import alembic.command
import alembic.config

from benchmarks.harness import ROOT
from benchmarks.rows import insert_jobs
from broker_sched.settings import load_settings
from broker_sched.store import backends
from broker_sched.store.database import Database
from tests.support.postgres import Postgres

STORED = 1_000_000


def run(url):
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
        stores = {"SQLite": f"sqlite:///{folder}/jobs.db", "PostgreSQL": postgres.new_database()}
        for name, database_url in stores.items():
            settings = load_settings(url=url, database_url=database_url)
            _make_old_store(backends.choose(settings).engine)
            seconds = asyncio.run(_time_to_open(Database(settings)))
            print(f"{name}, {STORED:,} jobs: {seconds * 1000:.0f} ms", flush=True)


def _make_old_store(engine):
    with engine.begin() as connection:
        config = alembic.config.Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(ROOT / "broker_sched/store/migrations"))
        alembic.command.upgrade(config, "0001")
    insert_jobs(engine, STORED, state="succeeded", phase=2**62, finished_at=1)
    engine.dispose()


async def _time_to_open(database):
    began = time.monotonic()
    await database.open()
    seconds = time.monotonic() - began
    await database.close()
    return seconds
