"""Places a run's steps: a column for each level, with fan-outs as one box."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from broker_sched.model.status import StepStatus

WIDTH, HEIGHT = 176, 52

_COLUMN = WIDTH + 48
_ROW = HEIGHT + 16
_MARGIN = 8
# If more steps than this share a level and a task, they are drawn as one box.
_MOST_ALIKE = 6
# A box takes the first of these that any of its steps has.
_STATE_PRECEDENCE = ("failed", "running", "retrying", "queued", "scheduled", "waiting", "cancelled")


@dataclass(eq=False)
class Box:
    steps: list[StepStatus]
    x: float = 0
    y: float = 0
    parents: list["Box"] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int] | None:
        """How many of the box's jobs are in each state, or None if it stands for one job."""
        if len(self.steps) > 1:
            return Counter(step.state.value for step in self.steps)
        return self.steps[0].items

    @property
    def state(self) -> str:
        states = {step.state.value for step in self.steps}
        return next((state for state in _STATE_PRECEDENCE if state in states), min(states))


class Graph(NamedTuple):
    boxes: list[Box]
    edges: list[str]
    """SVG paths."""
    width: float
    height: float
    box_size: tuple[int, int] = (WIDTH, HEIGHT)


def lay_out(steps: list[StepStatus]) -> Graph:
    columns = _columns(steps)
    boxes = [box for column in columns for box in column]
    box_of_step = {step.name: box for box in boxes for step in box.steps}
    tallest = max(map(len, columns), default=0)
    for index, column in enumerate(columns):
        for box in column:
            after = (box_of_step.get(name) for step in box.steps for name in step.after)
            box.parents = list(filter(None, dict.fromkeys(after)))
        # Each box goes near its parents, so that few edges cross.
        column.sort(key=lambda box: fmean([parent.y for parent in box.parents] or [0]))
        for row, box in enumerate(column):
            box.x = _MARGIN + index * _COLUMN
            box.y = _MARGIN + (row + (tallest - len(column)) / 2) * _ROW
    edges = [_edge(parent, box) for box in boxes for parent in box.parents]
    height = tallest * _ROW + (_ROW // 2 if any(map(_skips_a_column, boxes)) else 0)
    return Graph(boxes, edges, (len(columns) - 1) * _COLUMN + WIDTH + 2 * _MARGIN, height)


def _columns(steps: list[StepStatus]) -> list[list[Box]]:
    alike = Counter((step.level, step.task) for step in steps)
    levels: dict[int, dict[object, Box]] = defaultdict(dict)
    for step in steps:
        key = (step.task,) if alike[step.level, step.task] > _MOST_ALIKE else step.name
        levels[step.level].setdefault(key, Box([])).steps.append(step)
    return [list(levels[level].values()) for level in sorted(levels)]


def _skips_a_column(box: Box) -> bool:
    return any(box.x - parent.x > _COLUMN for parent in box.parents)


def _edge(parent: Box, child: Box) -> str:
    x1, y1 = parent.x + WIDTH, parent.y + HEIGHT / 2
    x2, y2 = child.x, child.y + HEIGHT / 2
    bend = (_COLUMN - WIDTH) / 2
    if child.x - parent.x <= _COLUMN:
        return f"M{x1:g} {y1:g}C{x1 + bend:g} {y1:g} {x2 - bend:g} {y2:g} {x2:g} {y2:g}"
    # The edge passes below the boxes in between, or it would seem to end at one of them.
    low = max(y1, y2) + _ROW / 2
    return (
        f"M{x1:g} {y1:g}C{x1 + bend:g} {y1:g} {x1 + bend:g} {low:g} {x1 + 2 * bend:g} {low:g}"
        f"H{x2 - 2 * bend:g}C{x2 - bend:g} {low:g} {x2 - bend:g} {y2:g} {x2:g} {y2:g}"
    )
