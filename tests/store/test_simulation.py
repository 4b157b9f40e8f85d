"""A few histories, and bugs that they must catch. The end-to-end layer plays more of them."""

import pytest

from broker_sched.engine import broadcasts
from broker_sched.engine.workflows import steps
from broker_sched.store.queries import continuations, entries, permits, stuck
from broker_sched.store.queries.steps import Countdown
from tests.simulation.history import play
from tests.simulation.servers import Servers


def test_random_histories_end_with_everything_final_and_free(database_url):
    with Servers(database_url) as servers:
        play(servers, range(10))


@pytest.mark.parametrize(
    ("module", "name", "bug", "complaint"),
    [
        (permits, "free", lambda *_: None, "not final|slots are left|come to an end"),
        (permits, "count_taken", lambda *_: 0, "permits of .* are taken"),
        (continuations, "add", lambda *_: None, "not final|healthy run"),
        (broadcasts, "end_orphaned", lambda *_: 0, "not final|come to an end"),
        (entries, "cut_at_first_gap", lambda _, __, start: start, "has run again|mixes"),
        (stuck, "functions_with_duplicate", lambda *_: [], "a function is lost"),
        (
            steps,
            "_count_down",
            lambda step, _: (Countdown(step.name, 0, False), True),
            "started before",
        ),
    ],
    ids=[
        "leaks permits",
        "ignores limits",
        "forgets sliced work",
        "forgets shards",
        "forgets steps",
        "forgets duplicates",
        "waits for one parent",
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, module, name, bug, complaint):
    monkeypatch.setattr(module, name, bug)
    monkeypatch.setattr("tests.simulation.history._MOST_ROUNDS", 1000)
    with Servers("sqlite:///jobs.db") as servers, pytest.raises(AssertionError, match=complaint):
        play(servers, range(200))
