"""Chooses the boxes and edges of a run's graph. The browser lays them out.

Every edge is true of all the steps in its two boxes. A run that is too large to read is shown in
part: what lies around one step, with a count on each box that has further neighbours.
"""

import collections
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from broker_sched.model.outline import OutlineStep, attention_to

MOST_BOXES = 120

_MOST_ALIKE = 6
"""If more steps than this have the same task, parents and children, they share a box."""
_MOST_NEIGHBOURS = 10
_MOST_EDGE_LEVELS = 1000
"""The layout's time grows with how many levels all edges cross."""


@dataclass(eq=False, slots=True)
class Box:
    steps: list[OutlineStep]
    key: str
    """It stays the same as the states of its steps change."""
    parents: list["Box"] = field(default_factory=list)
    children: list["Box"] = field(default_factory=list)
    hidden: int = 0
    """How many steps next to it are not shown."""

    @property
    def first(self) -> OutlineStep:
        """The step that needs the most attention."""
        return self.steps[0]

    @property
    def counts(self) -> list[tuple[str, int]]:
        """How many of its jobs are in each state, by attention. Empty if it is one job."""
        many = collections.Counter(step.state for step in self.steps) if self.steps[1:] else None
        return sorted((many or self.first.items or {}).items(), key=lambda it: attention_to(it[0]))


class Graph(NamedTuple):
    boxes: list[Box]
    edges: list[tuple[int, int]]
    """The indexes of a parent and its child."""
    focus: Box | None
    shown: int
    """How many steps the boxes hold."""


def of_run(steps: Sequence[OutlineStep], focus_name: str | None = None) -> Graph:
    """It opens at the named step, or else at the one that needs the most attention."""
    box_of = _boxes(steps)
    boxes = list(dict.fromkeys(box_of.values()))
    by_attention = heapq.nsmallest(MOST_BOXES, boxes, key=_attention)
    focus = box_of.get(focus_name or "") or next(iter(by_attention), None)
    chosen = set(boxes)
    if focus and (
        len(boxes) > MOST_BOXES
        or sum(_edge_levels(b, b.parents) for b in boxes) > _MOST_EDGE_LEVELS
    ):
        chosen = _around([focus, *by_attention])
    index_of = {box: index for index, box in enumerate(b for b in boxes if b in chosen)}
    for box in index_of:
        box.hidden = sum(len(b.steps) for b in box.parents + box.children if b not in chosen)
    edges = [(index_of[p], i) for box, i in index_of.items() for p in box.parents if p in chosen]
    return Graph(list(index_of), edges, focus, sum(len(box.steps) for box in chosen))


def _boxes(steps: Sequence[OutlineStep]) -> dict[str, Box]:
    """The box of each step, by the step's name."""
    children = collections.defaultdict(list)
    for step in steps:
        for name in step.after:
            children[name].append(step.name)
    alike = collections.defaultdict(list)
    for step in steps:
        links = frozenset(step.after), tuple(children.get(step.name, ()))
        alike[step.name if step.items else (step.task, links)].append(step)

    boxes = [box for group in alike.values() for box in _split(group)]
    box_of = {step.name: box for box in boxes for step in box.steps}
    for box in boxes:
        for parent in dict.fromkeys(map(box_of.get, box.steps[0].after)):
            if parent is not None:  # While a large run is being stored, it may not be there yet.
                box.parents.append(parent)
                parent.children.append(box)
    return box_of


def _split(alike: list[OutlineStep]) -> list[Box]:
    """Steps that have failed never hide in a box with others."""
    if len(alike) <= _MOST_ALIKE:
        return [Box([step], step.name) for step in alike]
    failed = [step for step in alike if step.state == "failed"]
    rest = [step for step in alike if step.state != "failed"]
    groups = [failed] if len(failed) > _MOST_ALIKE else [[step] for step in failed]
    return [
        Box(sorted(group, key=lambda step: step.attention), group[0].name)
        for group in (*groups, rest)
        if group
    ]


def _around(starts: list[Box]) -> set[Box]:
    """The boxes nearest to the first start, and then to the others, as far as there is room."""
    chosen: set[Box] = set()
    room = _MOST_EDGE_LEVELS
    for start in starts:
        waiting = collections.deque([start])
        while waiting and len(chosen) < MOST_BOXES:
            if (box := waiting.popleft()) in chosen:
                continue
            cost = _edge_levels(box, [b for b in box.parents + box.children if b in chosen])
            if cost <= room:
                chosen.add(box)
                room -= cost
                for side in (box.parents, box.children):
                    waiting += heapq.nsmallest(_MOST_NEIGHBOURS, side, key=_attention)
    return chosen


def _attention(box: Box) -> int:
    return box.first.attention


def _edge_levels(box: Box, neighbours: list[Box]) -> int:
    return sum(abs(box.first.level - other.first.level) for other in neighbours)
