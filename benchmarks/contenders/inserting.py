"""Tasks that insert rows into the PostgreSQL at `BENCH_SHOP`, singly and in batches."""

import functools
import os

import psycopg

from benchmarks.contenders import stopwatch
from broker_sched import App, Batch

app = App()


@functools.cache
def _connection():
    return psycopg.connect(os.environ["BENCH_SHOP"], autocommit=True)


@app.task(name="single")
def insert_one(number: int):
    stopwatch.count_job()
    _connection().execute("INSERT INTO events VALUES (%s)", [number])


@app.task(name="batched", batch=Batch(size=100, wait=1))
def insert_many(numbers: list[int]):
    for _ in numbers:
        stopwatch.count_job()
    _connection().execute("INSERT INTO events SELECT unnest(%s::int[])", [numbers])
