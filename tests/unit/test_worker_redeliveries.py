"""Which redeliveries count as a crash, and which belong to a job that is still running here."""

import pytest

from broker_sched.worker.consume.isolation import MAX_STREAK, Redeliveries
from broker_sched.worker.notices import _digest
from tests.support.deliveries import delivery_of, task

PLAIN = task()


@pytest.mark.parametrize(("streak", "is_suspect"), [(MAX_STREAK, True), (MAX_STREAK + 1, False)])
def test_a_redelivery_is_a_suspect_unless_a_whole_backlog_is_redelivered(streak, is_suspect):
    redeliveries = Redeliveries()
    redeliveries.streak = streak
    delivery = delivery_of(PLAIN, suspect=2)
    assert redeliveries.is_suspect(delivery, ran_alone=lambda _: not is_suspect) is is_suspect


@pytest.mark.parametrize("streak", [1, MAX_STREAK + 1])
@pytest.mark.parametrize("ran_alone", [False, True])
def test_the_last_counts_depend_only_on_proof_that_the_job_ran_alone(streak, ran_alone):
    redeliveries = Redeliveries()
    redeliveries.streak = streak
    delivery = delivery_of(PLAIN, suspect=3)
    assert redeliveries.is_suspect(delivery, ran_alone=lambda _: ran_alone) is ran_alone


def test_the_redeliveries_after_a_lost_connection_are_no_suspects():
    redeliveries = Redeliveries()
    redeliveries.connection_lost([])
    redeliveries.streak += 1
    assert not redeliveries.is_suspect(delivery_of(PLAIN), ran_alone=lambda _: True)


def test_a_running_job_takes_over_its_redelivery_once():
    running = delivery_of(PLAIN, {"id": "running"})
    running.started_at = 1.0
    redeliveries = Redeliveries()
    redeliveries.connection_lost([running, delivery_of(PLAIN, {"id": "waiting"})])

    assert not redeliveries.adopt(delivery_of(PLAIN, {"id": "waiting"}))
    assert not redeliveries.adopt(delivery_of(PLAIN, {"id": "running"}, attempt=2))
    redelivery = delivery_of(PLAIN, {"id": "running"})
    assert redeliveries.adopt(redelivery)
    assert running.acks is redelivery.acks
    assert redelivery.acks.unsettled == {redelivery.tag: running}
    assert not redeliveries.adopt(delivery_of(PLAIN, {"id": "running"}))


def test_a_message_has_the_digest_that_workers_of_release_0_1_give_it():
    digest = "772fcc9e37bfdaa496b3328c3fd06750df3eba9f90bc6cbd7b6a0004fa11f9c0"
    assert _digest(delivery_of(None, suspect=3, run="r")) == digest
