"""One call of a batch function, which is an attempt at each of several jobs."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from broker_sched.model.errors import InvalidJob
from broker_sched.model.outcome import Outcome, Progress, failure
from broker_sched.model.states import Reason
from broker_sched.tasks.execution import Execution
from broker_sched.tasks.failures import outcome_of
from broker_sched.tasks.signature import Arguments


class BatchExecution(Execution):
    """To an executor it is one execution, whose one argument is a list.

    Its `job` is the first job, with only the entries of `meta` that all have in common.
    """

    def __init__(self, members: Sequence[Execution]) -> None:
        self.members = members
        self.results: Sequence[Any] = ()
        """What the function has returned for the jobs that it was given."""
        first = members[0]
        meta = {
            name: value
            for name, value in first.job.meta.items()
            if all(name in each.job.meta and each.job.meta[name] == value for each in members)
        }

        def report(progress: Progress) -> None:
            for member in members:
                member.job._report(progress)

        current = replace(
            first.job, meta=meta, batch=[each.job for each in members], _report=report
        )
        super().__init__(first._task, first._job, current, first._max_result_size)

    @property
    def headers(self) -> dict[str, str]:
        return self.members[0].headers

    def arguments(self) -> Arguments:
        """Leaves out each job whose argument does not fit, and raises only if none is left."""
        items, self.job.batch = [], []
        for member in self.members:
            try:
                args, kwargs = member.arguments()
            except InvalidJob as refusal:
                self._refusal = refusal
            else:
                items += [*args, *kwargs.values()]
                self.job.batch.append(member.job)
        if not items and self._refusal is not None:
            raise self._refusal
        return [items], {}

    def _outcome_of_value(self, value: Any) -> Outcome:
        called = [member for member in self.members if member._refusal is None]
        if value is None:
            value = [None] * len(called)
        if not isinstance(value, list | tuple) or len(value) != len(called):
            got = (
                f"{len(value)} results"
                if isinstance(value, list | tuple)
                else f"a {type(value).__name__}"
            )
            cause = (
                f"the batch function got {len(called)} items and returned {got}: return None, "
                "or a list with a result or an exception for each item, in order"
            )
            return self._with_refusals([failure(Reason.INVALID_RESULT, cause)] * len(called))
        self.results = value
        return self._with_refusals(
            [
                outcome_of(result, self._task.retry)
                if isinstance(result, BaseException)
                else member._outcome_of_value(result)
                for member, result in zip(called, value, strict=True)
            ]
        )

    def _outcome_of_refusal(self) -> Outcome:
        return self._with_refusals([])

    def _with_refusals(self, of_called: list[Outcome]) -> Outcome:
        rest = iter(of_called)
        return Outcome(
            items=[
                each._outcome_of_refusal() if each._refusal else next(rest) for each in self.members
            ]
        )
