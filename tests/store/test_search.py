import random
from datetime import UTC, datetime

import pytest

from broker_sched.model.states import State
from broker_sched.protocol.requests import ListDead
from broker_sched.store.queries import search
from broker_sched.store.schema import jobs
from tests.support.store import Store

CHOICES = {
    "task": ["common"] * 20 + ["rare"],
    "queue": ["default"] * 3 + ["mail"],
    "state": ["succeeded"] * 10 + ["failed"],
    "error_type": [None] * 5 + ["E"],
    "schedule": [None, None, "s"],
    "run_id": [None] * 5 + ["r"],
}


@pytest.mark.parametrize("most_scanned", [7, 20_000])
def test_pages_add_up_to_exactly_what_matches(database_url, monkeypatch, most_scanned):
    monkeypatch.setattr(search, "MOST_SCANNED", most_scanned)
    monkeypatch.setattr(search, "_TIMES_A_PAGE", 2)
    dice = random.Random(1)
    rows = [
        {"id": f"j{n}", "generation": 1, "attempt": 1, "phase": 0}
        | {"submitted_at": n + dice.choice([0, 0, 0, -3, -60])}
        | {name: dice.choice(values) for name, values in CHOICES.items()}
        for n in range(200)
    ]
    with Store(database_url) as store, store.scratch():
        store.connection.execute(jobs.insert(), rows)
        for _ in range(60):
            like = dice.choice(rows)
            equal = {n: like[n] for n in dice.sample(list(CHOICES), dice.randrange(4)) if like[n]}
            since, until = dice.choice([None, 20, 150]), dice.choice([None, 25, 160])
            expected = [
                row["id"]
                for row in reversed(rows)
                if equal.items() <= row.items()
                and (since or -999) <= row["submitted_at"] < (until or 999)
            ]
            state = equal.pop("state", None)
            wanted = ListDead(**equal, limit=dice.choice([3, 50]))
            wanted.since, wanted.until = (
                t and datetime.fromtimestamp(t, UTC) for t in (since, until)
            )
            found = []
            while True:
                page = search.page(store.connection, wanted, state and State(state))
                found += [job.id for job in page.jobs]
                if (cursor := page.cursor) is None:
                    break
                wanted.cursor = cursor
            assert found == expected, (wanted, state)
