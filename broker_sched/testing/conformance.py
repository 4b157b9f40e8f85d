"""What a worker relies on in an executor, as pytest tests to inherit."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, ClassVar

import pytest

from broker_sched.app import App
from broker_sched.client.submitting import JobLike
from broker_sched.model import codec
from broker_sched.model.outcome import Outcome
from broker_sched.model.states import Reason
from broker_sched.testing.harness import ExecutorHarness, Gate

_AWKWARD = "naïve 日本語 🙂 'a' \"b\" \\n $HOME `id` ; %s {0}\n\ttwo  spaces"

_Hold = Callable[[], tuple[Future[Outcome], Gate]]


class ExecutorSuite:
    """Subclass it as `TestSomething`, and give it an app and three jobs of your executor."""

    app: ClassVar[App]
    can_stop_work: ClassVar[bool] = True
    """False if the work goes on after a cancel, as a thread's does."""
    patience: ClassVar[float] = 30
    """The seconds that any one step may take."""

    def echoing(self, text: str) -> JobLike:
        """A job that has `text` somewhere in its result."""
        raise NotImplementedError("an ExecutorSuite needs `def echoing(self, text)`")

    def failing(self) -> JobLike:
        """A job whose work fails."""
        raise NotImplementedError("an ExecutorSuite needs `def failing(self)`")

    def waiting(self, port: int) -> JobLike:
        """A job that connects to 127.0.0.1:`port`, and succeeds once an HTTP answer comes."""
        pytest.skip("concurrency, cancels and timeouts need `def waiting(self, port)`")

    @pytest.fixture(scope="class")
    @classmethod
    def sched_shared_bench(cls) -> Iterator[ExecutorHarness]:
        with contextlib.closing(ExecutorHarness(cls.app, cls.patience)) as bench:
            yield bench

    @pytest.fixture
    def sched_bench(self, sched_shared_bench: ExecutorHarness) -> Iterator[ExecutorHarness]:
        yield sched_shared_bench
        sched_shared_bench.clear()

    @pytest.fixture
    def sched_hold(self, sched_bench: ExecutorHarness) -> Iterator[_Hold]:
        with contextlib.ExitStack() as gates:

            def hold() -> tuple[Future[Outcome], Gate]:
                gate = gates.enter_context(Gate(self.patience))
                job = sched_bench.start(self.waiting(gate.port))
                gate.await_caller(job)
                return job, gate

            yield hold

    def test_text_comes_back_unchanged(self, sched_bench: ExecutorHarness) -> None:
        self._check_echo(sched_bench, _AWKWARD)

    def test_each_job_gets_its_own_result(self, sched_bench: ExecutorHarness) -> None:
        jobs = {text: sched_bench.start(self.echoing(text)) for text in ("job-one", "job-two")}
        for text, job in jobs.items():
            result = _result(sched_bench.ended(job))
            found = [each for each in jobs if _holds(result, each)]
            assert found == [text], f"the job for {text!r} returned {result!r}"

    def test_a_failure_fails_only_its_attempt(self, sched_bench: ExecutorHarness) -> None:
        outcome = sched_bench.ended(sched_bench.start(self.failing()))
        assert outcome.reason is not None, f"run must raise, but gave {bytes(outcome.result)!r}"
        assert outcome.reason not in (Reason.INVALID_RESULT, Reason.INVALID_ARGUMENTS), outcome
        self._check_echo(sched_bench)

    def test_jobs_run_side_by_side(self, sched_bench: ExecutorHarness, sched_hold: _Hold) -> None:
        for job, gate in reversed([sched_hold(), sched_hold()]):
            gate.answer()
            _result(sched_bench.ended(job))

    def test_a_cancel_stops_its_job_and_no_other(
        self, sched_bench: ExecutorHarness, sched_hold: _Hold
    ) -> None:
        (job, gate), (other, others_gate) = sched_hold(), sched_hold()
        sched_bench.cancel(job)
        outcome = sched_bench.ended(job, "run did not end after a cancel")
        assert outcome.reason is not None, "run swallowed the cancel: let CancelledError out"
        self._check_stopped(gate)
        others_gate.answer()
        _result(sched_bench.ended(other))

    def test_a_timeout_stops_its_job(self, sched_bench: ExecutorHarness, sched_hold: _Hold) -> None:
        job, gate = sched_hold()
        sched_bench.time_out(job)
        outcome = sched_bench.ended(job, "run did not end after its timeout")
        assert outcome.reason is Reason.TIMEOUT, "run swallowed the timeout: let CancelledError out"
        self._check_stopped(gate)

    def test_a_cancel_at_the_first_await_does_no_harm(self, sched_bench: ExecutorHarness) -> None:
        job = sched_bench.start(self.echoing("cancelled"), cancel_at_once=True)
        sched_bench.ended(job, "run did not end after a cancel")
        self._check_echo(sched_bench)

    def test_stop_leaves_nothing_on_the_loop(self, sched_bench: ExecutorHarness) -> None:
        self._check_echo(sched_bench)
        left = sched_bench.stop()
        assert not left, f"stop left tasks running: {left}"

    def _check_echo(self, bench: ExecutorHarness, text: str = "still working") -> None:
        result = _result(bench.ended(bench.start(self.echoing(text))))
        assert _holds(result, text), f"{text!r} is not in the result, {result!r}"

    def _check_stopped(self, gate: Gate) -> None:
        if self.can_stop_work:
            assert gate.has_hung_up(), "run has ended, but its work still holds the connection"


def _result(outcome: Outcome) -> Any:
    error = outcome.error
    assert error is None, f"the job failed as {outcome.reason}: {error.traceback or error.message}"
    return codec.decode(outcome.result)


def _holds(value: Any, text: str) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(_holds(item, text) for item in items)
    return isinstance(value, str) and text in value
