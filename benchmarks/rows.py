"""Fills a store with many jobs, far quicker than running them."""

import sqlalchemy as sa

from broker_sched.store import schema


def insert_jobs(engine, count, **values):
    row = {"task": "old", "queue": "default", "priority": 4, "generation": 1, "attempt": 1}
    row |= {"submitted_at": 1, "body": b'{"task":"old"}', **values}
    numbers = sa.select(sa.literal(1).label("n")).cte(recursive=True)
    numbers = numbers.union_all(sa.select(numbers.c.n + 1).where(numbers.c.n < count))
    constants = [sa.literal(value, schema.jobs.c[name].type) for name, value in row.items()]
    rows = sa.select(sa.literal("old-") + sa.cast(numbers.c.n, sa.Text), *constants)
    with engine.begin() as connection:
        connection.execute(schema.jobs.insert().from_select(["id", *row], rows))
