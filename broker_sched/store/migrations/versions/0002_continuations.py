"""Sliced work, what is set aside, and what the rescuer and the relay need to know.

The new columns are empty, so no table is rewritten, and a server of release 0.1 can go on.
"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "continuations",
        sa.Column("seq", _SERIAL, primary_key=True),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("generation", sa.Integer(), nullable=False),
        sa.Column("step", sa.Text()),
        sa.Column("cursor", sa.BigInteger(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
    op.create_index("continuations_in_order", "continuations", ["subject", "seq"])
    op.create_table(
        "set_aside",
        sa.Column("seq", _SERIAL, primary_key=True),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("exchange", sa.Text()),
        sa.Column("routing_key", sa.LargeBinary()),
        sa.Column("properties", sa.LargeBinary()),
        sa.Column("body", sa.LargeBinary()),
    )
    op.create_index("set_aside_by_id", "set_aside", ["id"], unique=True)
    op.add_column("jobs", sa.Column("released_at", sa.Double()))
    op.add_column("runs", sa.Column("unprepared", sa.Integer()))
    op.add_column("steps", sa.Column("free_places", sa.Integer()))
    op.add_column("outbox", sa.Column("made_at", sa.Double()))
    op.add_column("outbox", sa.Column("refused_by", sa.Text()))
    for name, columns, condition in [
        ("outbox_ready", ["seq"], sa.text("refused_by IS NULL")),
        ("outbox_refused", ["refused_by", "seq"], sa.text("refused_by IS NOT NULL")),
    ]:
        op.create_index(name, "outbox", columns, sqlite_where=condition, postgresql_where=condition)
