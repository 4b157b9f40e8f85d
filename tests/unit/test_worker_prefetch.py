"""How many jobs a worker fetches."""

import random

import pytest

from broker_sched.settings import MIB
from broker_sched.worker.consume import prefetch
from broker_sched.worker.consume.prefetch import MAX_EXTRA, PrefetchPolicy, Shrink


def policy_after(seconds, size=100):
    policy = PrefetchPolicy()
    policy.observe(jobs=4, seconds=4 * seconds, size=4 * size)
    return policy


def should_shrink(present, *, held, is_quorum, extra=10):
    return prefetch.should_shrink(
        prefetch=present, slots=4, extra=extra, held=held, is_quorum=is_quorum
    )


def larger_prefetch(present, *, extra, held, held_from_cancelled=0, unconfirmed=0):
    return prefetch.larger_prefetch(
        prefetch=present,
        slots=4,
        extra=extra,
        held=held,
        held_from_cancelled=held_from_cancelled,
        unsettled=held + unconfirmed,
    )


def test_nothing_extra_is_held_before_a_job_has_finished():
    assert PrefetchPolicy().extra(usable_slots=100) == 0


@pytest.mark.parametrize(
    ("seconds", "usable_slots", "extra"),
    [(0.01, 4, 16), (0.01, 1, 4), (0.01, 0, 0), (0.2, 100, 20), (0.25, 100, 0), (0, 1, MAX_EXTRA)],
)
def test_extra_jobs_amount_to_forty_milliseconds_of_work(seconds, usable_slots, extra):
    assert policy_after(seconds).extra(usable_slots) == extra


def test_extra_jobs_are_bounded_in_bytes():
    assert policy_after(0.0001, size=2 * MIB).extra(usable_slots=4) == 8


def test_the_estimate_follows_slower_jobs_at_once():
    policy = policy_after(0.001)
    assert policy.extra(usable_slots=1) == 40
    policy.observe(jobs=1, seconds=0.01, size=100)
    assert policy.extra(usable_slots=1) == 4


def test_the_estimate_follows_faster_jobs_step_by_step():
    policy = policy_after(0.01)
    extras = [policy.extra(usable_slots=1)]
    for _ in range(3):
        policy.observe(jobs=100, seconds=0.1, size=100)
        extras.append(policy.extra(usable_slots=1))
    assert extras == [4, 12, 22, 29]
    assert policy.extra(usable_slots=1) == 29, "with no new job, the estimate stays"


def test_quick_jobs_among_slow_ones_seldom_raise_the_prefetch():
    draw, policy, extras = random.Random(1), policy_after(0.3), []
    for _ in range(1000):
        seconds = [0.005 * 400 ** draw.random() for _ in range(draw.randint(1, 6))]  # Up to 2 s.
        policy.observe(jobs=len(seconds), seconds=sum(seconds), size=100)
        extras.append(policy.extra(usable_slots=20))
    assert extras.count(0) > 950


@pytest.mark.parametrize("is_quorum", [False, True])
def test_a_prefetch_may_stay_at_twice_the_wanted_extra(is_quorum):
    assert should_shrink(24, held=100, is_quorum=is_quorum) is Shrink.NO


def test_on_classic_queues_a_larger_prefetch_always_shrinks():
    assert should_shrink(25, held=0, is_quorum=False) is Shrink.YES
    assert should_shrink(5, held=0, is_quorum=False, extra=0) is Shrink.YES


def test_on_quorum_queues_a_prefetch_that_is_not_in_use_does_not_shrink():
    assert should_shrink(500, held=24, is_quorum=True) is Shrink.NO


def test_on_quorum_queues_a_prefetch_in_use_shrinks_only_behind_a_backlog():
    assert should_shrink(500, held=25, is_quorum=True) is Shrink.IF_QUEUES_HAVE_JOBS


@pytest.mark.parametrize(
    ("present", "held", "larger"), [(0, 0, 24), (13, 23, 24), (14, 0, None), (0, 24, None)]
)
def test_for_short_jobs_the_prefetch_grows_when_under_half_of_the_extra(present, held, larger):
    assert larger_prefetch(present, extra=20, held=held) == larger


def test_for_slow_jobs_only_the_free_slots_are_fetched():
    assert larger_prefetch(0, extra=0, held=0) == 4
    assert larger_prefetch(0, extra=0, held=3, held_from_cancelled=3) == 1
    assert larger_prefetch(0, extra=0, held=4, held_from_cancelled=4) is None
    assert larger_prefetch(4, extra=0, held=0) is None


def test_for_slow_jobs_the_prefetch_grows_as_those_of_a_cancelled_subscription_end():
    assert larger_prefetch(1, extra=0, held=3, held_from_cancelled=3) is None
    assert larger_prefetch(1, extra=0, held=2, held_from_cancelled=2) == 2


@pytest.mark.parametrize("extra", [0, 20])
def test_nothing_more_is_fetched_while_the_broker_does_not_confirm(extra):
    tolerated = 2 * MAX_EXTRA + 4
    assert larger_prefetch(0, extra=extra, held=0, unconfirmed=tolerated) == 4 + extra
    assert larger_prefetch(0, extra=extra, held=0, unconfirmed=tolerated + 1) is None
