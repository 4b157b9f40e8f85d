"""A schedule's stored next time follows when the reading of its expression is corrected."""

from datetime import UTC, datetime

import pytest

from broker_sched.engine.schedules import definitions
from broker_sched.model.job import Job
from broker_sched.model.schedule import Schedule
from broker_sched.store.queries import schedules
from broker_sched.store.queries.schedules import Advance


def on_new_year(day, hour, minute=0):
    return datetime(2027, 1, day, hour, minute, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("cron", "stored", "wanted"),
    [
        ("0 7 * * ? *", on_new_year(1, 12, 7), on_new_year(2, 7)),
        ("0 7 * * ? *", on_new_year(1, 5, 7), on_new_year(1, 7)),  # It was missed meanwhile.
        ("0/5 8 ? * * *", on_new_year(9, 8), on_new_year(2, 8)),
        ("0 0 5 1/1 * MON-FRI", on_new_year(2, 5), on_new_year(4, 5)),
        ("0 7 * * ? *", on_new_year(2, 7), None),
        ("0 7 * * *", on_new_year(1, 12, 7), None),
    ],
)
def test_only_a_misread_time_is_moved_and_only_once(engine, cron, stored, wanted):
    engine.now = on_new_year(1, 12)
    engine.run(definitions.put, [Schedule("s", cron=cron, job=Job("t"))])
    schedules.advance(engine.connection, [Advance("s", stored)])
    moves, after = engine.run(definitions.realign, "")
    assert [move.next_at for move in moves] == ([wanted] if wanted else [])
    assert schedules.get(engine.connection, "s").next_at == (wanted or stored)
    assert engine.run(definitions.realign, after) == ([], None)
    assert engine.run(definitions.realign, "")[0] == []
