"""Runs under pytest-django, on PostgreSQL and Django 6."""

import time
from datetime import UTC, datetime, timedelta

import pytest
from asgiref.sync import async_to_sync
from broker_sched_django import app
from django.core import checks
from django.db import transaction
from django.tasks import TaskResultStatus, default_task_backend, signals
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.utils import timezone
from shop import api, tasks
from shop.models import Note

from broker_sched import Client, GiveUp, JobCancelled, RetryLater
from broker_sched.testing import run_job

READY, RUNNING, FAILED, SUCCESSFUL = TaskResultStatus


def finished(result):
    deadline = time.monotonic() + 60
    while not result.is_finished:
        assert time.monotonic() < deadline, result
        time.sleep(0.02)
        result.refresh()
    return result


@pytest.fixture
def heard():
    heard = []

    def note(signal, sender, task_result, **_):
        assert sender is type(task_result.task.get_backend())
        heard.append((task_result.id, task_result.status))

    for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
        signal.connect(note)
    yield lambda result: [status for id, status in heard if id == result.id]
    for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
        signal.disconnect(note)


@pytest.mark.django_db(transaction=True)
def test_with_a_worker_a_server_and_a_relay(sched_start, sched_relay, sched_settings, heard):
    sched_start(app)
    hanging = api.hang.enqueue()

    result = api.echo.using(priority=-7, queue_name="mail").enqueue(1, (2,), self_=b"x")
    assert (result.status, result.attempts, result.args) == (READY, 0, [1, [2]])
    assert finished(result).return_value == [[1, [2]], {"self_": "x"}]
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert (result.attempts, result.errors) == (1, [])
    assert api.echo.get_result(result.id) == result
    assert async_to_sync(api.echo.aget_result)(result.id) == result
    assert sorted(heard(result)) == [READY, RUNNING, SUCCESSFUL]
    with pytest.raises(TaskResultMismatch):
        api.count.get_result(result.id)
    for unknown in ("nope", "", "%", tasks.write.submit("a").id):
        with pytest.raises(TaskResultDoesNotExist):
            default_task_backend.get_result(unknown)

    retried = finished(async_to_sync(api.flaky.using(priority=3).aenqueue)(1))
    assert retried.return_value == [retried.id, 2, 3]
    assert [error.exception_class for error in retried.errors] == [api.Refused]
    assert sorted(heard(retried)) == [READY, RUNNING, RUNNING, SUCCESSFUL]
    failed = finished(api.flaky.enqueue(2))
    assert (failed.status, failed.attempts, heard(failed).count(FAILED)) == (FAILED, 2, 1)
    assert "Refused: attempt 2" in failed.errors[-1].traceback
    once = finished(api.fail.using(backend="default").enqueue("plain"))
    assert ([e.exception_class for e in once.errors], once.backend) == ([KeyError], "default")
    assert finished(api.no_json.enqueue()).errors[0].exception_class is TypeError
    assert finished(api.elsewhere.using(backend="default").enqueue()).return_value == "ran"

    soon = timezone.now() + timedelta(seconds=0.3)
    assert finished(api.echo.using(run_after=soon).enqueue()).started_at >= soon
    later = api.echo.using(run_after=soon + timedelta(days=1)).enqueue()
    assert api.echo.get_result(later.id) == later
    app.job(later.id).cancel()
    assert finished(later).errors[0].exception_class is JobCancelled

    with transaction.atomic():
        undone = api.echo.enqueue()
        transaction.set_rollback(True)
    with transaction.atomic():
        kept = async_to_sync(api.count.aenqueue)("committed")
        Note.objects.create(text="committed")
    assert api.count.get_result(kept.id) == kept
    sched_relay()
    assert finished(kept).return_value == 1
    with pytest.raises(TaskResultDoesNotExist):
        undone.refresh()

    with Client(**sched_settings) as client:  # As a schedule or another language would.
        assert client.submit("shop.api.count", args=["committed"]).result(60) == 1
    assert [error.exception_class for error in finished(hanging).errors] == [TimeoutError]


def test_priorities_keep_their_order_and_the_default(sched_capture):
    for priority in range(-100, 101):
        api.echo.using(priority=priority).enqueue()
    ours = [job.priority for job in sched_capture.jobs]
    assert (ours == sorted(ours), set(ours)) == (True, set(range(1, 11)))
    assert ours[99:102] == [3, 4, 5]


def test_a_captured_task_runs_with_no_broker(sched_capture, heard):
    result = api.flaky.enqueue(0)
    job = sched_capture.assert_submitted(api.flaky.module_path, args=[0])
    assert run_job(app, job, attempt=2) == [result.id, 2, 0]
    for kind, error, last in [
        ("plain", KeyError, RUNNING),
        ("final", GiveUp, FAILED),
        ("later", RetryLater, RUNNING),
    ]:
        result = api.fail.enqueue(kind)
        with pytest.raises(error):
            run_job(app, sched_capture.jobs[-1])
        assert heard(result)[-1] == last


def test_a_receiver_that_fails_does_not_fail_a_finished_job(sched_capture):
    def refuse(**_):
        raise RuntimeError

    signals.task_finished.connect(refuse)
    api.echo.enqueue()
    assert run_job(app, *sched_capture.jobs) == [[], {}]
    signals.task_finished.disconnect(refuse)


def test_without_time_zones_times_are_local(sched_capture, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    nine = datetime.fromisoformat("2100-01-01T09:00")
    assert api.echo.using(run_after=nine).enqueue().enqueued_at.tzinfo is None
    sched_capture.assert_submitted(api.echo.module_path, run_at=datetime(2100, 1, 1, tzinfo=UTC))


def test_what_cannot_be_a_job_is_refused_at_once(sched_capture):
    with pytest.raises(TypeError):
        api.echo.enqueue(object())
    with pytest.raises(InvalidTask):
        api.echo.using(queue_name="unlisted")
    assert sched_capture.jobs == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"OUTBX": "default"}, "did you mean 'OUTBOX'?"),
        ({"OUTBOX": True}, "there is no database True"),
        ({"RETRY": 3}, "retry must be like"),
        ({"TIMEOUT": -1}, "timeout"),
    ],
)
def test_the_system_check_names_a_bad_option(settings, options, message):
    settings.TASKS = {"default": {"BACKEND": settings.BACKEND, "OPTIONS": options}}
    (found,) = checks.run_checks()
    assert (found.id, message in found.msg) == ("broker_sched.E002", True), found.msg


def test_the_backend_needs_the_app(settings):
    settings.INSTALLED_APPS = ["shop"]
    assert [each.id for each in default_task_backend.check()] == ["broker_sched.E003"]
