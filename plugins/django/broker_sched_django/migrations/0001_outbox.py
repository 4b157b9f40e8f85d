"""Makes the outbox table. A table that `broker-sched outbox create` has made is kept."""

from typing import Any, ClassVar

from django.db import migrations, router
from django.db.migrations.operations.base import Operation

_INDEX = (
    "CREATE INDEX IF NOT EXISTS broker_sched_outbox_waiting ON broker_sched_outbox (seq) "
    "WHERE error IS NULL"
)
CREATE = {
    "postgresql": [
        """CREATE TABLE IF NOT EXISTS broker_sched_outbox (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text NOT NULL DEFAULT gen_random_uuid()::text,
    job text NOT NULL,
    headers text,
    created_at double precision NOT NULL DEFAULT extract(epoch FROM clock_timestamp()),
    error text
)""",
        _INDEX,
        """CREATE OR REPLACE FUNCTION broker_sched_outbox_notify() RETURNS trigger LANGUAGE plpgsql
AS $$ BEGIN NOTIFY broker_sched_outbox; RETURN NULL; END $$""",
        "DROP TRIGGER IF EXISTS notify ON broker_sched_outbox",
        "CREATE TRIGGER notify AFTER INSERT ON broker_sched_outbox "
        "EXECUTE FUNCTION broker_sched_outbox_notify()",
    ],
    "sqlite": [
        """CREATE TABLE IF NOT EXISTS broker_sched_outbox (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL DEFAULT (lower(hex(randomblob(16)))),
    job TEXT NOT NULL,
    headers TEXT,
    created_at REAL NOT NULL DEFAULT ((julianday('now') - 2440587.5) * 86400),
    error TEXT
)""",
        _INDEX,
    ],
}
_DROP = {
    "postgresql": [
        "DROP TABLE IF EXISTS broker_sched_outbox",
        "DROP FUNCTION IF EXISTS broker_sched_outbox_notify()",
    ],
    "sqlite": ["DROP TABLE IF EXISTS broker_sched_outbox"],
}


class CreateOutbox(Operation):
    """Does nothing on a database that no relay can read, so that `migrate` works there too."""

    def describe(self) -> str:
        return "Create the outbox table"

    def state_forwards(self, app_label: str, state: Any) -> None:
        """The table has no model."""

    def database_forwards(self, app_label: str, schema_editor: Any, *_: Any) -> None:
        _execute(CREATE, app_label, schema_editor)

    def database_backwards(self, app_label: str, schema_editor: Any, *_: Any) -> None:
        _execute(_DROP, app_label, schema_editor)


def _execute(statements: dict[str, list[str]], app_label: str, schema_editor: Any) -> None:
    if router.allow_migrate(schema_editor.connection.alias, app_label):
        for statement in statements.get(schema_editor.connection.vendor, ()):
            schema_editor.execute(statement, params=None)


class Migration(migrations.Migration):
    initial = True
    operations: ClassVar = [CreateOutbox()]
