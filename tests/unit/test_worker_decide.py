"""What a worker does with a delivery, and how an attempt ends."""

import pytest

from broker_sched import Limit
from broker_sched.amqp import ladder
from broker_sched.amqp.topology import Names
from broker_sched.model.outcome import CANCELLED, EXPIRED, Outcome, failure
from broker_sched.model.states import Reason
from broker_sched.protocol.headers import JobHeaders
from broker_sched.worker import decide
from broker_sched.worker.decide import Ending, HandBack, PassToServer, Refuse, Start, WaitLonger
from tests.support.deliveries import MAX_JOB_SIZE, delivery_of, task, unread_delivery

NOW = 1_000_000_000.0
EXPIRES_NOW = {"expires_at": "2001-09-09T01:46:40Z"}
NEEDS_THE_SERVER = [{"key": "k"}, {"delay": 5}, {"run_at": "2030-01-01T00:00:00Z"}]
UNKNOWN_TASK_TIMEOUT_MS = 60_000

PLAIN = task()
LIMITED = task(limits=[Limit("api", concurrency=2)])
SUCCESS = Outcome()


def on_arrival(delivery, now=NOW):
    return decide.on_arrival(delivery, None, now)


def on_runnable(delivery, is_suspect=False):
    return decide.on_runnable(delivery, is_suspect=is_suspect, known_tasks=["sends"])


def on_outcome(delivery, outcome):
    return decide.on_outcome(delivery, outcome, UNKNOWN_TASK_TIMEOUT_MS)


def cancelled(delivery):
    delivery.is_cancelled = True
    return delivery


def started(delivery):
    delivery.started_at = NOW
    return delivery


# On arrival


@pytest.mark.parametrize("known_task", [PLAIN, None])
def test_a_plain_job_is_runnable_whether_or_not_its_task_is_known(known_task):
    assert on_arrival(delivery_of(known_task)) is None


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"not JSON", Reason.UNREADABLE),
        (b'{"task": "send", "key": "k", "colour": 1}', Reason.INVALID_JOB),
        (b'{"task": "send", "v": 2}', Reason.UNKNOWN_TASK),
        (b" " * (MAX_JOB_SIZE + 1), Reason.TOO_LARGE),
    ],
    ids=["unreadable", "invalid", "newer", "large"],
)
def test_a_message_that_is_no_valid_job_is_refused_with_its_problem(body, reason):
    delivery = unread_delivery(body)
    problem = delivery.read(MAX_JOB_SIZE)
    assert decide.on_arrival(delivery, problem, NOW) == Refuse(failure(reason, str(problem)))


@pytest.mark.parametrize("job", NEEDS_THE_SERVER, ids=str)
def test_a_job_with_a_key_or_a_time_is_passed_until_a_server_has_admitted_it(job):
    assert on_arrival(delivery_of(PLAIN, job)) == PassToServer([])
    assert on_arrival(delivery_of(None, job)) == PassToServer([])
    assert on_arrival(delivery_of(PLAIN, job, admitted=1)) is None


@pytest.mark.parametrize(("job", "admitted"), [({}, 0), ({"key": "k"}, 0), ({"key": "k"}, 1)])
def test_a_limited_job_is_passed_with_the_permits_that_it_needs(job, admitted):
    delivery = delivery_of(LIMITED, job, admitted=admitted)
    [permit] = LIMITED.permits_for(delivery.job)
    assert on_arrival(delivery) == PassToServer([permit])


def test_a_limited_job_is_runnable_once_its_permits_are_granted():
    assert on_arrival(delivery_of(LIMITED, admitted=1, granted=1)) is None


@pytest.mark.parametrize("known_task", [PLAIN, LIMITED, None])
def test_a_cancelled_or_expired_job_is_refused_before_it_asks_for_permits(known_task):
    assert on_arrival(cancelled(delivery_of(known_task))) == Refuse(CANCELLED)
    assert on_arrival(delivery_of(known_task, EXPIRES_NOW)) == Refuse(EXPIRED)


def test_a_job_is_runnable_until_the_moment_that_it_expires():
    assert on_arrival(delivery_of(PLAIN, EXPIRES_NOW), now=NOW - 0.001) is None


def test_a_cancel_comes_before_expiry():
    assert on_arrival(cancelled(delivery_of(PLAIN, EXPIRES_NOW))) == Refuse(CANCELLED)


def test_admission_comes_before_a_cancel_and_expiry():
    delivery = cancelled(delivery_of(PLAIN, {"key": "k", **EXPIRES_NOW}))
    assert on_arrival(delivery) == PassToServer([])


# Once it is runnable


@pytest.mark.parametrize(
    ("suspect_count", "run"),
    [
        (0, Start()),
        (1, Start()),
        (2, Start(isolated=True)),
        (3, Start(isolated=True, alone=True)),
        (5, Start(isolated=True, alone=True)),
    ],
)
def test_a_job_is_kept_further_from_others_as_its_suspect_count_grows(suspect_count, run):
    assert on_runnable(delivery_of(PLAIN, suspect=suspect_count)) == run


def test_a_job_that_crashed_three_workers_alone_is_refused():
    crashed = failure(Reason.CRASHED, "workers kept dying while it ran alone")
    assert on_runnable(delivery_of(PLAIN, suspect=6)) == Refuse(crashed)


@pytest.mark.parametrize("suspect_count", [0, 6])
def test_an_unknown_task_is_refused_with_the_nearest_name_before_crashes_count(suspect_count):
    outcome = on_runnable(delivery_of(None, suspect=suspect_count)).outcome
    assert outcome.reason is Reason.UNKNOWN_TASK
    assert outcome.error.message.startswith("no task is named 'send'")
    assert "sends" in outcome.error.message


@pytest.mark.parametrize(("known_task", "suspect_count"), [(PLAIN, 0), (PLAIN, 6), (None, 0)])
def test_a_suspect_is_handed_back_before_anything_else(known_task, suspect_count):
    delivery = delivery_of(known_task, suspect=suspect_count)
    assert on_runnable(delivery, is_suspect=True) == HandBack()


# On an outcome


def test_a_result_succeeds():
    assert on_outcome(started(delivery_of(PLAIN)), SUCCESS) is Ending.SUCCEED


@pytest.mark.parametrize("reason", [Reason.EXCEPTION, Reason.TIMEOUT, Reason.CRASHED])
def test_a_failure_is_retried_until_the_retries_are_spent(reason):
    outcome = failure(reason, "no luck")
    assert on_outcome(started(delivery_of(PLAIN, attempt=3)), outcome) is Ending.RETRY
    assert on_outcome(started(delivery_of(PLAIN, attempt=4)), outcome) is Ending.DEAD_LETTER


@pytest.mark.parametrize(
    ("max_retries", "attempt", "ending"), [(0, 1, Ending.DEAD_LETTER), (9, 9, Ending.RETRY)]
)
def test_a_jobs_own_max_retries_overrides_its_tasks(max_retries, attempt, ending):
    delivery = started(delivery_of(PLAIN, {"max_retries": max_retries}, attempt=attempt))
    assert on_outcome(delivery, failure(Reason.EXCEPTION, "no luck")) is ending


@pytest.mark.parametrize(
    "reason", [Reason.NOT_RETRYABLE, Reason.INVALID_ARGUMENTS, Reason.INVALID_RESULT]
)
def test_a_failure_that_no_retry_would_mend_is_dead_lettered_at_once(reason):
    assert on_outcome(started(delivery_of(PLAIN)), failure(reason, "no")) is Ending.DEAD_LETTER


def test_a_job_that_was_refused_for_its_crashes_is_not_retried():
    delivery = delivery_of(PLAIN, suspect=6)
    assert on_outcome(delivery, on_runnable(delivery).outcome) is Ending.DEAD_LETTER


def test_an_invalid_message_is_dead_lettered():
    delivery = unread_delivery(b"not JSON")
    refusal = decide.on_arrival(delivery, delivery.read(MAX_JOB_SIZE), NOW)
    assert on_outcome(delivery, refusal.outcome) is Ending.DEAD_LETTER


@pytest.mark.parametrize(
    ("waited_ms", "ending"),
    [
        (0, Ending.WAIT_FOR_NEWER_WORKER),
        (UNKNOWN_TASK_TIMEOUT_MS - 1, Ending.WAIT_FOR_NEWER_WORKER),
        (UNKNOWN_TASK_TIMEOUT_MS, Ending.DEAD_LETTER),
    ],
)
def test_an_unknown_task_waits_for_a_newer_worker_until_the_timeout(waited_ms, ending):
    delivery = delivery_of(None, unknown_ms=waited_ms)
    assert on_outcome(delivery, failure(Reason.UNKNOWN_TASK, "which?")) is ending


def test_an_expired_job_is_dropped():
    assert on_outcome(delivery_of(PLAIN), EXPIRED) is Ending.DROP_EXPIRED


@pytest.mark.parametrize("reason", list(Reason))
def test_any_failure_of_a_cancelled_job_ends_as_cancelled(reason):
    delivery = cancelled(started(delivery_of(PLAIN)))
    assert on_outcome(delivery, failure(reason, "no")) is Ending.DROP_CANCELLED


def test_a_result_stands_unless_the_task_saw_its_cancel():
    delivery = cancelled(started(delivery_of(PLAIN)))
    assert on_outcome(delivery, SUCCESS) is Ending.SUCCEED
    delivery.saw_cancel = True
    assert on_outcome(delivery, SUCCESS) is Ending.DROP_CANCELLED


def test_deciding_leaves_the_delivery_as_it_was():
    delivery = cancelled(started(delivery_of(LIMITED, EXPIRES_NOW, suspect=2)))
    before = dict(vars(delivery))
    on_arrival(delivery)
    on_runnable(delivery)
    on_outcome(delivery, CANCELLED)
    assert vars(delivery) == before


# What the next attempt carries


def test_a_retry_starts_its_counts_anew_and_keeps_its_identity():
    kept = {"generation": 2, "admitted": 1, "tick_ms": 7, "run": "r", "links": "l"}
    headers = JobHeaders(attempt=2, restarts=4, suspect=3, unknown_ms=9, granted=1, **kept)
    following = decide.headers_for_retry(headers, Outcome(reason=Reason.EXCEPTION), retry_at=12.5)
    assert following == JobHeaders(attempt=3, ready_ms=12_500, **kept)


@pytest.mark.parametrize(("before", "after"), [(0, 0), (2, 2), (5, 2)])
def test_a_retry_after_a_crash_stays_isolated_but_not_alone(before, after):
    crash = Outcome(reason=Reason.CRASHED)
    assert decide.headers_for_retry(JobHeaders(suspect=before), crash, 0).suspect == after


def test_a_wait_that_spends_no_retry_leaves_them_all_for_real_failures():
    waiting = Outcome(reason=Reason.EXCEPTION, retry_after=1, spends_retry=False)
    failing = Outcome(reason=Reason.EXCEPTION)
    delivery, endings = started(delivery_of(PLAIN, {"max_retries": 1})), []
    for outcome in (waiting, waiting, failing, waiting, failing):
        endings.append(on_outcome(delivery, outcome))
        delivery.job_headers = decide.headers_for_retry(delivery.job_headers, outcome, 0)
    assert endings == [Ending.RETRY] * 4 + [Ending.DEAD_LETTER]


@pytest.mark.parametrize(
    ("early_by", "in_ladder", "wanted"),
    [(5, 12.8, 5), (0.05, 12.8, None), (3600, 0.4, 0.4), (3600, 0, None)],
)
def test_an_early_retry_waits_again_but_a_wrong_clock_costs_one_wait_at_most(
    early_by, in_ladder, wanted
):
    delivery = delivery_of(LIMITED, attempt=2, granted=1, ready_ms=int((NOW + early_by) * 1000))
    delivery.properties.headers |= ladder.entry(Names("n"), in_ladder)[1]
    assert on_arrival(delivery) == (wanted and WaitLonger(wanted))


def test_waits_for_a_newer_worker_double_up_to_ten_seconds_and_end_at_the_timeout():
    waits = []
    while sum(waits) < 30_000:
        waits.append(decide.wait_for_newer_worker_ms(sum(waits), timeout_ms=30_000))
    assert waits == [1_000, 1_000, 2_000, 4_000, 8_000, 10_000, 4_000]
