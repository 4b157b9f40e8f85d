"""A workflow: a graph of steps, in the one JSON shape that files and requests share."""

import collections
import graphlib
import json
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob, nearest
from broker_sched.model.job import KEY_OPTIONS, LONGEST_NAME, Job, Name, check_fields, new_id
from broker_sched.model.states import Reason

MOST_STEPS = 100_000
MOST_ITEMS = 100_000
LARGEST_WORKFLOW = 15 * 1024 * 1024

SUCCEEDED, FAILED, ALWAYS = "succeeded", "failed", "always"
RESULT, OUTCOME, PARAM, LITERAL = "$result", "$outcome", "$param", "$literal"
FIELD = "$field"
_REFERENCES = (RESULT, FIELD, OUTCOME, PARAM, LITERAL)

# A slash would make the ids of a run's jobs ambiguous.
_PART = re.compile(r"[^/\x00-\x1f]+")
_LONGEST_RUN_ID = 100


class Step(Job):
    """A job, and its place in the graph."""

    after: list[str] | str = msgspec.field(default_factory=list)
    for_each: list[Any] | dict[str, Any] | None = None
    when: str = SUCCEEDED
    max_parallel: Annotated[int, Meta(ge=1, le=MOST_ITEMS)] | None = None
    allow_failures: bool = False


class StoredStep(Step):
    """With the fields that only a server sets, for the steps of a broadcast."""

    inbox: str | None = None
    shard: str | None = None


class WorkflowData(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A workflow. `id`, `key`, `meta` and `params` belong to the run that it starts."""

    name: Name
    steps: dict[str, Step]
    id: str | None = None
    key: Name | None = None
    meta: dict[str, Any] | None = None
    params: dict[str, Any] = {}
    v: Annotated[int, Meta(ge=1, le=1)] = 1
    resumable: bool = True
    """False for one whose failed runs undo their own steps."""


class Graph(msgspec.Struct):
    """By step name: its parents, its children, and its level, which is 1 with no parents."""

    parents: dict[str, list[str]]
    children: dict[str, list[str]]
    levels: dict[str, int]


class _Steps(msgspec.Struct):
    steps: dict[str, msgspec.Raw]


_WORKFLOW = codec.Reader(WorkflowData, "workflow", Step)
_STEP = codec.Reader(Step, "step")
_STEPS = codec.Reader(_Steps, "workflow")


def job_id(run: str, step: str, item: int | None = None) -> str:
    return f"{run}/{step}" if item is None else f"{run}/{step}/{item}"


def read_workflow(data: bytes) -> WorkflowData:
    try:
        workflow = _WORKFLOW.read(data, LARGEST_WORKFLOW)
    except InvalidJob as error:
        if "$.steps[...]" in str(error):  # msgspec does not name the key.
            for name, step in _STEPS.read(data, LARGEST_WORKFLOW).steps.items():
                _STEP.read(bytes(step), LARGEST_WORKFLOW, f"step {name[:100]!r}")
        raise
    json.loads(data, object_pairs_hook=_refuse_duplicates)  # msgspec keeps the last in silence.
    return workflow


def check(
    workflow: WorkflowData, more_params: tuple[str, ...] = (), run_id: str | None = None
) -> Graph:
    """Checks a workflow and returns its graph. The steps' fields get their one spelling.

    `run_id` is an id like those that its runs will get, if the workflow gives none.
    """
    if not 0 < len(workflow.steps) <= MOST_STEPS:
        raise InvalidJob(f"a workflow has 1 to {MOST_STEPS:,} steps, not {len(workflow.steps):,}")
    run_id = (run_id or new_id()) if workflow.id is None else workflow.id
    if len(run_id) > _LONGEST_RUN_ID or not _PART.fullmatch(run_id):
        raise InvalidJob("a run's id is 1 to 100 characters, and none is '/'")
    parents = {}
    params = {*workflow.params, *more_params}
    for name, step in workflow.steps.items():
        try:
            _check_name(name, step, run_id)
            parents[name] = _check_step(name, step, workflow.steps, params)
        except ValueError as error:
            raise InvalidJob(f"step {name[:100]!r}: {error}") from None
    try:
        order = list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        path = error.args[1] if len(error.args[1]) < 50 else [*error.args[1][:48], "…"]
        raise InvalidJob(f"the workflow has a cycle: {' → '.join(path)}") from None
    graph = Graph(parents, {name: [] for name in parents}, {})
    for name in order:
        graph.levels[name] = max((graph.levels[parent] for parent in parents[name]), default=0) + 1
        for parent in parents[name]:
            graph.children[parent].append(name)
    return graph


def refuse_unknown_params(
    workflow: WorkflowData, declared: Iterable[str], given: Iterable[str]
) -> None:
    """Refuses a param that the workflow neither declares nor uses: it is probably misspelt."""
    used = (name for s in workflow.steps.values() for kind, name in references(s) if kind == PARAM)
    known = {*declared, *used}
    if unknown := set(given) - known:
        name = min(unknown)
        raise InvalidJob(f"the workflow has no param {name[:100]!r}{nearest(name, known)}")


def substitute(value: Any, look_up: Callable[[str, str], Any]) -> Any:
    """The value with each reference replaced by `look_up(kind, name)`, or by a field of that."""
    if type(value) is list:
        return [substitute(item, look_up) for item in value]
    if type(value) is not dict:
        return value
    if len(value) == 1 and (kind := next(iter(value))).startswith("$"):
        if kind == LITERAL:
            return value[kind]
        if kind not in _REFERENCES:
            hint = nearest(kind, _REFERENCES)
            raise ValueError(f"{kind[:40]!r} is no reference (wrap data in $literal){hint}")
        if kind == FIELD:
            return _field(value[kind], look_up)
        if type(value[kind]) is not str:
            raise ValueError(f"{kind} takes a name")
        return look_up(kind, value[kind])
    return {key: substitute(item, look_up) for key, item in value.items()}


def _field(path: Any, look_up: Callable[[str, str], Any]) -> Any:
    is_path = type(path) is list and len(path) > 1 and type(path[0]) is str
    if not (is_path and all(type(part) in (str, int) for part in path)):
        raise ValueError('$field takes a step and then keys or indexes, like ["order", "items", 0]')
    step, *parts = path
    if (value := look_up(FIELD, step)) is None:  # As for a step that has not succeeded.
        return None
    for part in parts:
        if type(value) is dict and str(part) in value:
            value = value[str(part)]
        elif type(value) is list and type(part) is int and -len(value) <= part < len(value):
            value = value[part]
        else:
            hint = nearest(str(part), value) if type(value) is dict else ""
            cause = f"the result of step {step[:100]!r} has no field {repr(part)[:100]}{hint}"
            raise InvalidJob(cause, Reason.INVALID_ARGUMENTS)
    return value


def references(step: Step) -> list[tuple[str, str]]:
    """The kind and name of each reference in a step's arguments."""
    found: list[tuple[str, str]] = []
    for value in (step.args, list(step.kwargs.values()), step.for_each):
        if value:
            substitute(value, lambda kind, name: found.append((kind, name)))
    return found


def parents_of(step: Step) -> list[str]:
    """The steps named in `after`, and those whose result or outcome the step takes."""
    named = [step.after] if isinstance(step.after, str) else step.after
    referenced = [name for kind, name in references(step) if kind != PARAM]
    return list(dict.fromkeys(named + referenced))


def _check_name(name: str, step: Step, run_id: str) -> None:
    room = LONGEST_NAME - len(job_id(run_id, "", None if step.for_each is None else MOST_ITEMS))
    if len(name) > room or not _PART.fullmatch(name):
        raise ValueError(
            f"its name is 1 to {room} characters, so that RUN/STEP fits an id, and none is '/'"
        )


def _check_step(name: str, step: Step, steps: dict[str, Step], params: set[str]) -> list[str]:
    """Returns the step's parents, or raises `ValueError`."""
    if step.id is not None or step.key is not None:
        raise ValueError("a step takes no id or key; give them to the run")
    if any(getattr(step, option) is not None for option in KEY_OPTIONS):
        raise ValueError("a step has no key, so it takes no unique or debounce")
    check_fields(step)
    step.when = step.when.strip().lower()
    if step.when not in (SUCCEEDED, FAILED, ALWAYS):
        raise ValueError(f"`when` is succeeded, failed or always, not {step.when[:40]!r}")
    if step.for_each is None and (step.max_parallel or step.allow_failures):
        raise ValueError("max_parallel and allow_failures need for_each")
    if isinstance(step.for_each, dict) and list(step.for_each) not in (
        [RESULT],
        [FIELD],
        [PARAM],
        [LITERAL],
    ):
        raise ValueError('for_each takes a list, {"$result": STEP}, a $field or {"$param": NAME}')
    parents = parents_of(step)
    for kind, target in references(step):
        if kind == PARAM and target not in params:
            raise ValueError(f"the run has no param {target[:100]!r}{nearest(target, params)}")
    for parent in parents:
        if parent not in steps:
            raise ValueError(f"there is no step {parent[:100]!r}{nearest(parent, steps)}")
    if step.when == FAILED and not parents:
        raise ValueError("`when: failed` needs a step in `after` that could fail")
    return parents


def _refuse_duplicates(pairs: list[tuple[str, Any]]) -> None:
    if len(pairs) > 1 and len(dict(pairs)) < len(pairs):
        name = collections.Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise InvalidJob(f"the workflow has a duplicate step or field, {name[:100]!r}")
