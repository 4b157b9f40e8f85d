"""The outbox table in one of the project's databases."""

import importlib
import json
import os
from typing import Any

from django.conf import settings
from django.db import connections, router

from broker_sched import ConfigError
from broker_sched_django import under_test

_LABEL = "broker_sched_django"
_TABLE = "broker_sched_outbox"


def problem_with(alias: object) -> str | None:
    """Says why a database cannot have an outbox, if it cannot."""
    if not isinstance(alias, str) or alias not in connections:
        return f"there is no database {alias!r}; DATABASES has {', '.join(map(repr, connections))}"
    if (vendor := connections[alias].vendor) not in ("postgresql", "sqlite"):
        return f"the outbox needs PostgreSQL or SQLite, but database {alias!r} is {vendor}"
    if not router.allow_migrate(alias, _LABEL):
        return f"a router keeps the migration of {_LABEL} out of database {alias!r}: allow it there"
    return None


def variables(alias: str) -> dict[str, str]:
    """Tells `broker-sched outbox` the database. A command line would show its password."""
    from sqlalchemy import URL  # Only the relay should pay for it.

    if problem := problem_with(alias):
        raise ConfigError(problem)
    connection = connections[alias]
    if connection.vendor == "postgresql":
        url = URL.create("postgresql", **_parts_of_url(connection))
    elif connection.is_in_memory_db():
        raise ConfigError(
            f"a relay cannot read database {alias!r}, which is in memory: give it a file, "
            'in a test with "TEST": {"NAME": ...}'
        )
    else:
        url = URL.create("sqlite", database=str(connection.settings_dict["NAME"]))
    return {"BROKER_SCHED_OUTBOX_URL": url.render_as_string(hide_password=False)}


def _parts_of_url(connection: Any) -> dict[str, Any]:
    """Keeps the parameters that libpq takes. The others are objects or options of psycopg."""
    query = {
        name: str(value)
        for name, value in connection.get_connection_params().items()
        if isinstance(value, str | int | os.PathLike) and name != "prepare_threshold"
    }
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        query["options"] = f"{query.get('options', '')} -c role={escaped}".strip()
    parts: dict[str, Any] = {}
    # The relay's log shows these parts, but they cannot hold a socket's folder or a list of hosts.
    if _is_plain(query.get("host", "")) and query.get("port", "0").isdecimal():
        parts |= {"host": query.pop("host"), "port": int(query.pop("port", 0)) or None}
    if _is_plain(query.get("dbname", "")):
        parts["database"] = query.pop("dbname")
    return parts | {"query": query}


def _is_plain(text: str) -> bool:
    return bool(text) and all(each.isalnum() or each in "_.-" for each in text)


def waiting_job(alias: str, job_id: str) -> dict[str, Any] | None:
    """The job with that id, if it is still a row."""
    connection = connections[alias]
    pattern = f"%{connection.ops.prep_for_like_query(json.dumps(job_id))}%"
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT job FROM {_TABLE} WHERE job {connection.operators['contains']}", [pattern]
        )
        bodies = [body for (body,) in cursor.fetchall()]
    for body in bodies:
        try:
            job = json.loads(body)
        except ValueError:  # Any program may insert a row.
            continue
        if isinstance(job, dict) and job.get("id") == job_id:
            return job
    return None


def prepare_test_table(using: str, **_: Any) -> None:
    """Does for a test database what Django does only for the tables of models.

    It makes the table if migrations are turned off, and empties it after a flush between tests.
    """
    if using not in under_test.replaced_names() or problem_with(using):
        return
    connection = connections[using]
    with connection.cursor() as cursor:
        if _TABLE in connection.introspection.table_names(cursor):
            cursor.execute(f"DELETE FROM {_TABLE}")
        elif _LABEL in settings.MIGRATION_MODULES and not settings.MIGRATION_MODULES[_LABEL]:
            migration = importlib.import_module(f"{_LABEL}.migrations.0001_outbox")
            for statement in migration.CREATE[connection.vendor]:
                cursor.execute(statement)
