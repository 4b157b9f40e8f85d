"""The table of transitions, the choice of the next one, and the manual's picture of both."""

import ast
import re

import pytest

from broker_sched.engine.release import next_transition
from broker_sched.model import transitions
from broker_sched.model.rank import PHASE_ENDED, Rank
from broker_sched.model.states import FINAL_STATES, State
from broker_sched.model.transitions import PERMANENT, TRANSITIONS, Effect, may_replace
from broker_sched.store.rows import PendingJob
from tests.support.lab import ROOT


def test_the_manuals_diagram_has_exactly_the_tables_transitions():
    page = (ROOT / "docs/states.md").read_text()
    drawn = {
        (None if source == "[*]" else source, target, name)
        for source, target, names in re.findall(r"^ +(\S+) --> (\w+): (.+)$", page, re.MULTILINE)
        for name in names.split(", ")
    }
    assert drawn == {
        (source, transition.target, transition.name)
        for transition in TRANSITIONS
        for source in transition.sources
        if source != transition.target
    }
    assert re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE) == list(State)


def test_every_state_can_be_reached_and_can_lead_to_an_end():
    assert {transition.target for transition in TRANSITIONS} == set(State)
    can_end = {s for t in TRANSITIONS if t.target.is_final for s in t.sources}
    assert can_end >= set(State) - FINAL_STATES


def test_only_a_provisional_cancel_ends_a_job_without_closing_it():
    ends = [transition for transition in TRANSITIONS if transition.target.is_final]
    assert [t for t in ends if Effect.CLOSE not in t.effects] == [transitions.CANCEL_PROVISIONALLY]
    assert all(Effect.WAKE_WAITERS in transition.effects for transition in ends)


def test_only_a_release_sends_a_job():
    assert [t for t in TRANSITIONS if Effect.SEND in t.effects] == [transitions.RELEASE]


def test_the_engine_uses_every_transition():
    used = set(transitions.REPORTED.values())
    for file in (ROOT / "broker_sched/engine").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            name = getattr(node, "id", None) or getattr(node, "attr", "")
            if isinstance(value := getattr(transitions, name, None), transitions.Transition):
                used.add(value)
    assert used == set(TRANSITIONS)


def test_a_success_stands_against_its_own_generation_only():
    ended = Rank(1, 1, PHASE_ENDED)
    assert sorted(PERMANENT) == [State.SUCCEEDED]
    assert not may_replace(State.SUCCEEDED, ended, Rank(1, 2, 1))
    assert may_replace(State.SUCCEEDED, ended, Rank(2, 1, 1))
    assert may_replace(State.FAILED, ended, Rank(1, 2, 1))
    assert not may_replace(State.FAILED, ended, ended)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "release"),
        ({"run_at": 100}, "release"),
        ({"run_at": 101}, "schedule"),
        ({"run_at": 101, "needs": b"[]"}, "schedule"),
        ({"run_at": 100, "needs": b"[]"}, "await permits"),
        ({"run_at": 101, "needs": b"[]", "expires_at": 100}, "expire"),
        ({"expires_at": 101}, "release"),
        ({"needs": b"[]", "has_permits": True}, "release"),
        ({"needs": b"[]", "has_permits": True, "expires_at": 100}, "release"),
        ({"fair_key": "a", "run_at": 101}, "schedule"),
        ({"fair_key": "a", "needs": b"[]"}, "await permits"),
        ({"fair_key": "a", "needs": b"[]", "has_permits": True}, "await turn"),
        ({"fair_key": "a", "has_turn": True}, "release"),
    ],
)
def test_a_job_waits_for_its_time_then_its_permits_and_then_its_turn(fields, expected):
    job = PendingJob(id="a", task="t", queue="default", priority=4, submitted_at=0, **fields)
    assert next_transition(job, now=100).name == expected
