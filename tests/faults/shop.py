"""A user's database, in whose transactions jobs are submitted."""

import json

import sqlalchemy as sa

_INSERT = sa.text("INSERT INTO broker_sched_outbox (job) VALUES (:job)")


class Shop:
    def __init__(self, lab, url):
        self.url = url
        self._engine = sa.create_engine(
            url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool
        )
        assert lab.cli("outbox", "create", url).returncode == 0

    def insert(self, jobs, *, commits):
        with self._engine.connect() as connection:
            connection.execute(_INSERT, [{"job": json.dumps(job)} for job in jobs])
            if commits:
                connection.commit()

    def unforwarded(self):
        with self._engine.connect() as connection:
            return connection.scalars(sa.text("SELECT seq FROM broker_sched_outbox")).all()
