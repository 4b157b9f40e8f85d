"""Reads the store behind the servers' backs, and backs it up as the manual says."""

import contextlib
import sqlite3
import subprocess

import sqlalchemy as sa

_JOBS = """SELECT id, task, state, attempt, reason, result, error, tick, run_id, released_at,
    submitted_at, finished_at, step = 'item' AND item IS NULL AS is_fan_out FROM jobs"""
_LEFTOVERS = {
    "unfinished job": """SELECT id FROM jobs
        WHERE state IN ('scheduled', 'waiting', 'queued', 'running', 'retrying')""",
    "permit still held": "SELECT job_id FROM slots",
    "run still open": "SELECT id FROM runs WHERE finished_at IS NULL",
    "unsent message": "SELECT seq FROM outbox",
    "unfinished continuation": "SELECT subject FROM continuations",
}


class Store:
    def __init__(self, url):
        self._url = url
        self._file = sa.make_url(url).database if url.startswith("sqlite") else None
        self._engine = sa.create_engine(
            url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool
        )

    def jobs(self):
        return {row.id: row for row in self._read(_JOBS)}

    def runs(self):
        return dict(self._read("SELECT id, state FROM runs"))

    def journals(self):
        """Each job that has a journal, with the stretch that holds it."""
        return set(map(tuple, self._read("SELECT job_id, stretch FROM journals")))

    def leftovers(self):
        """What must be gone once the work is done, by kind."""
        found = {kind: [row[0] for row in self._read(query)] for kind, query in _LEFTOVERS.items()}
        return {kind: ids for kind, ids in found.items() if ids}

    def last_retry_at(self):
        return self._read("SELECT max(retry_at) FROM jobs WHERE state = 'retrying'")[0][0] or 0

    def back_up(self, backup):
        if self._file:
            copy_sqlite(self._file, backup)
        else:
            subprocess.run(["pg_dump", "-Fc", "-f", backup, self._url], check=True)

    def restore(self, backup):
        if self._file:
            copy_sqlite(backup, self._file)
        else:
            subprocess.run(["pg_restore", "--clean", "-1", "-d", self._url, backup], check=True)

    def _read(self, query):
        with self._engine.connect() as connection:
            return connection.execute(sa.text(query)).all()


def copy_sqlite(source, target):
    with (
        contextlib.closing(sqlite3.connect(source)) as original,
        contextlib.closing(sqlite3.connect(target)) as copy,
    ):
        original.backup(copy)
