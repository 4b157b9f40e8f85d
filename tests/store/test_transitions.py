"""The store's guards agree with the table of transitions, for every pair of states."""

import itertools
import json

import pytest
import sqlalchemy as sa

from broker_sched.amqp.forwarding import pack_properties
from broker_sched.engine.transitions import IllegalTransition, apply, apply_reported
from broker_sched.model import transitions
from broker_sched.model.outcome import CANCELLED
from broker_sched.model.rank import PHASE_DEAD_LETTER, PHASE_ENDED, Rank
from broker_sched.model.states import State
from broker_sched.model.transitions import REPORTED, TRANSITIONS, Effect, may_replace
from broker_sched.protocol.events import Event
from broker_sched.store.queries import jobs as job_queries
from broker_sched.store.rows import Copy, Report
from broker_sched.store.schema import jobs
from tests.support.store import Store

ROW = {"queue": "default", "priority": 4, "generation": 1, "attempt": 1, "phase": 1}
BY_ID = [
    transition
    for transition in TRANSITIONS
    if transition not in REPORTED.values()
    and transition.target not in (State.SCHEDULED, State.WAITING)
    and transition not in (transitions.PUBLISH, transitions.RELEASE)
]


@pytest.fixture
def store(database_url):
    with Store(database_url) as store:
        yield store


def insert(store, rows):
    store.connection.execute(jobs.insert(), [ROW | {"submitted_at": 1} | row for row in rows])


def states(store):
    return dict(store.connection.execute(sa.select(jobs.c.id, jobs.c.state)).all())


@pytest.mark.parametrize("copies", [[], [Copy("other", "t", "q", 4, 1, b"{}")]])
def test_a_report_replaces_a_row_exactly_when_the_table_says_so(store, copies):
    stored_ranks = itertools.product((1, 2, 3), (1, 2, 3), (0, 1, PHASE_DEAD_LETTER, PHASE_ENDED))
    cases = list(itertools.product(State, itertools.starmap(Rank, stored_ranks)))
    for state in REPORTED:
        finished_at = None if state in (State.QUEUED, State.RUNNING) else 5
        events = [
            Event(str(n), state, "q", generation=2, attempt=2, picked_at=1, finished_at=finished_at)
            for n in range(len(cases))
        ]
        reported = Rank(2, 2, events[0].phase)
        with store.scratch():
            rows = [{"state": str(stored)} | rank._asdict() for stored, rank in cases]
            insert(store, [row | {"id": str(n)} for n, row in enumerate(rows)])
            store.run(apply_reported, copies, [Report("w", event) for event in events])
            query = sa.select(jobs.c.id).where(jobs.c.worker == "w", jobs.c.state == str(state))
            replaced = {cases[int(job_id)] for job_id in store.connection.scalars(query)}
        assert replaced == {case for case in cases if may_replace(*case, reported)}, state
        assert 0 < len(replaced) < len(cases)


def test_a_transition_by_id_leaves_only_its_source_states_and_has_its_effects(store):
    properties = pack_properties({"reply_to": "inbox"})
    for transition in BY_ID:
        with store.scratch():
            common = {"is_open": True, "properties": properties}
            insert(store, [common | {"id": str(state), "state": str(state)} for state in State])
            store.run(apply, transition, [str(state) for state in State], CANCELLED)
            work, after = store.last_work, states(store)
            closed = store.connection.scalars(sa.select(jobs.c.id).where(~jobs.c.is_open)).all()
        assert after == {s: transition.target if s in transition.sources else s for s in State}
        for effect, ids in [
            (Effect.REPLY, [json.loads(message.body)["id"] for message in work.messages]),
            (Effect.OBSERVE, [event.id for event in work.ended_by_server]),
            (Effect.WAKE_WAITERS, work.finished_ids),
            (Effect.CLOSE, closed),
        ]:
            expected = transition.sources if effect in transition.effects else ()
            assert sorted(ids) == sorted(expected), (transition.name, effect)


@pytest.mark.parametrize("name", ["WAKE", "REPLAY", "RESEND"])
def test_a_whole_job_advances_only_from_a_source_state(store, name):
    transition = getattr(transitions, name)
    with store.scratch():
        insert(store, [{"id": str(state), "state": str(state), "body": b"{}"} for state in State])
        for job in job_queries.load(store.connection, [str(state) for state in State]):
            if job.state in transition.sources:
                store.run(apply, transition, [job])
            else:
                with pytest.raises(IllegalTransition, match=f"which is {job.state}"):
                    store.run(apply, transition, [job])
        assert states(store) == {s: "queued" if s in transition.sources else s for s in State}
        assert len(store.released) == len(transition.sources)
