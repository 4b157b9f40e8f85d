"""What the dashboard works out by itself: graphs, timelines, edits and words."""

import random
import sys
import threading
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from starlette.datastructures import QueryParams

from broker_sched import RequestFailed
from broker_sched.model.job_log import FIRST_BYTES, LAST_BYTES, Line, LogBuffer
from broker_sched.model.outline import OutlineStep
from broker_sched.model.selection import Selection, read_selection, size_of
from broker_sched.model.task_figures import bucket_of, percentile
from broker_sched.model.times import moment, read_duration
from broker_sched.web.dashboard import bulk, edits, formatting, forms, graph, timeline


def outline(parents, **states):
    """Steps of one task, from the parents of each. A step has succeeded unless `states` has it."""
    steps = {}
    for name, after in parents.items():
        level = 1 + max((steps[each].level for each in after), default=-1)
        steps[name] = OutlineStep(name, level, list(after), "t", states.get(name, "succeeded"))
    return list(steps.values())


def lanes(count, length):
    return {
        f"s{lane}_{at}": [f"s{lane}_{at - 1}"] * bool(at)
        for lane in range(count)
        for at in range(length)
    }


def test_lanes_of_one_task_keep_their_names():
    drawn = graph.of_run(outline(lanes(10, 10), s3_4="failed"))
    assert (len(drawn.boxes), len(drawn.edges), drawn.shown) == (100, 90, 100)
    assert drawn.focus.first.name == "s3_4"


def test_like_steps_share_a_box_with_true_counts_and_a_failure_stands_out():
    parents = {"a": [], **{f"m{n}": ["a"] for n in range(1000)}}
    parents["z"] = [name for name in parents if name != "a"]
    drawn = graph.of_run(outline(parents, m7="failed", m8="skipped", z="skipped"))
    assert [(box.first.name, box.counts) for box in drawn.boxes] == [
        ("a", []),
        ("m7", []),
        ("m8", [("skipped", 1), ("succeeded", 998)]),
        ("z", []),
    ]
    assert sorted(drawn.edges) == [(0, 1), (0, 2), (1, 3), (2, 3)]


@pytest.mark.parametrize(("count", "length"), [(1, 1101), (1000, 10)])
def test_a_large_run_opens_at_its_failure_or_at_the_step_asked_for(count, length):
    last = f"s{count - 1}_{length - 1}"
    steps = outline(lanes(count, length), **{last: "failed"})
    for asked, focus in ((None, last), ("s0_5", "s0_5"), ("nobody", last)):
        drawn = graph.of_run(steps, asked)
        assert drawn.focus.first.name == focus
        assert drawn.focus in drawn.boxes
        assert len(drawn.boxes) == drawn.shown == graph.MOST_BOXES


@pytest.mark.parametrize("seed", range(20))
def test_every_edge_is_true_and_every_other_is_counted(seed):
    rng = random.Random(seed)
    parents = {}
    for number in range(rng.choice([5, 100, 600])):
        pool = list(parents)[-rng.choice([3, 600]) :] if number % 3 else list(parents)[:2]
        parents[f"s{number}"] = rng.sample(pool, min(len(pool), rng.randrange(4)))
    drawn = graph.of_run(outline(parents, **{rng.choice(list(parents)): "failed"}))
    links = {(parent, child) for child, after in parents.items() for parent in after}
    names = [[step.name for step in box.steps] for box in drawn.boxes]
    shown = {name for group in names for name in group}
    edges = {(a, b) for p, c in drawn.edges for a in names[p] for b in names[c]}
    assert edges == {link for link in links if shown.issuperset(link)}
    for box in drawn.boxes:
        neighbours = {name for link in links if box.first.name in link for name in link}
        assert box.hidden == len(neighbours - shown)


def test_a_purged_step_counts_as_failed():
    steps = outline({f"s{n}": [] for n in range(8)})
    for step in steps:
        step.task = step.stored_state = None
    assert graph.of_run(steps).focus.counts == [("failed", 8)]


def test_a_timeline_tells_waiting_from_running_and_finds_the_critical_steps():
    steps = outline({"a": [], "quick": ["a"], "slow": ["a"], "z": ["quick", "slow"], "never": []})
    for step, times in zip(steps, [(101, 102), (102, 103), (104, 108), (109, 110)], strict=False):
        step.started_at, step.finished_at = times
    rows = timeline.of_run(
        steps, SimpleNamespace(submitted_at=moment(100), finished_at=moment(110))
    )
    assert [(row.subject.name, row.is_critical, row.waiting, row.running) for row in rows] == [
        ("a", True, (0, 10), (10, 10)),
        ("quick", False, (20, 0), (20, 10)),
        ("slow", True, (20, 20), (40, 40)),
        ("z", True, (80, 10), (90, 10)),
    ]


def test_the_critical_steps_go_on_through_a_skipped_one():
    steps = outline({"a": [], "skipped": ["a"], "z": ["skipped"]})
    for step, times in zip(steps, [(1, 2), (None, 2), (3, 4)], strict=True):
        step.started_at, step.finished_at = times
    rows = timeline.of_run(steps, SimpleNamespace(submitted_at=moment(0), finished_at=moment(4)))
    assert [(row.subject.name, row.is_critical) for row in rows] == [("a", True), ("z", True)]


def test_a_form_saves_only_what_was_changed_and_not_over_another_change():
    form = QueryParams("was_a=1&was_b=1&was_c=1&a=1&b=2&c=1")
    assert edits.edited(form, {"a": "9", "b": "1", "c": "1"}) == {"b": "2"}
    assert edits.edited(form, {"a": "1", "b": "1", "c": "1"}, ("b", "c")) == {"b": "2", "c": "1"}
    for now in ({"a": "1", "b": "9", "c": "1"}, {"a": "1", "b": "1", "c": "9"}):
        with pytest.raises(RequestFailed, match="to “9”"):
            edits.edited(form, now, ("b", "c"))


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(90_000, "1 d 1 h"), (100, "1 min 40 s"), (604_800, "7 d"), (1.25, "1 s 250 ms")],
)
def test_a_period_is_exact_and_can_be_typed(seconds, text):
    assert (formatting.period(seconds), read_duration(text)) == (text, seconds)


def test_long_names_that_differ_at_the_end_are_told_apart():
    names = [f"load_the_customers_of_region_{region}" for region in ("north", "south")]
    assert [formatting.shortened(name, 21) for name in names] == [
        "load_the…region_north",
        "load_the…region_south",
    ]


@pytest.mark.parametrize(
    "text", ["2026-12-26", "2026-12-26 00:00:00 UTC", "2026-12-26t00:00z", "2026-12-26T01:00+01:00"]
)
def test_a_filter_takes_a_date_and_the_time_that_pages_show(text):
    assert forms.job_filter({"since": text}) == {"since": datetime(2026, 12, 26, tzinfo=UTC)}


def test_a_filter_trims_only_what_is_typed_and_that_wins_over_a_chip():
    entered = forms.entered_filter(QueryParams("task=+a+&none=task&fair_key=bob+"))
    assert entered == {"task": "a", "fair_key": "bob "}


def test_a_notice_counts_by_outcome():
    assert bulk.report("Replayed", {"retried": 12, "expired": 3}, 0) == (
        "Replayed 12 jobs. Past their expiry, and so not run: 3."
    )
    assert bulk.report("Cancelled", {"already_started": 1}, 0).startswith("Running, and told")
    assert bulk.report("Cancelled", {}, 4).startswith("Cancelled 0 jobs. Left alone")


def test_a_selection_is_small_and_comes_back_whole():
    selection = Selection([*range(1, 200_000), 2**40], 5.5)
    text = selection.as_text()
    assert read_selection(text) == selection
    assert size_of(text) == 200_000
    assert len(text) < 1000
    for wrong in ("", "x", "é", text[:20], text[4:]):
        with pytest.raises(RequestFailed, match="no dry run's selection"):
            read_selection(wrong)


def test_a_log_keeps_its_beginning_and_its_end():
    buffer = LogBuffer()
    for number in range(10_000):
        buffer.add(Line(1, "INFO", "app", str(number)))
    log = buffer.snapshot()
    assert [line.message for line in log.first] == list(map(str, range(len(log.first))))
    assert (log.last[-1].message, log.written) == ("9999", 10_000)
    assert int(log.last[0].message) == len(log.first) + log.omitted
    assert len(log.first) < len(log.last) < (FIRST_BYTES + LAST_BYTES) / 50


def test_a_finalizer_may_log_in_the_midst_of_another_line():
    buffer, line = LogBuffer(), Line(1, "INFO", "app", "x")

    def log_while_interrupted():
        # Like the garbage collector, a profiler runs code on the same thread at any call.
        sys.setprofile(lambda *_: buffer.add(line))
        buffer.add(line)
        sys.setprofile(None)

    thread = threading.Thread(target=log_while_interrupted, daemon=True)
    thread.start()
    thread.join(10)
    assert not thread.is_alive()
    assert len(buffer.snapshot().first) == buffer.written > 1


def test_a_percentile_is_within_nine_percent():
    counts = dict.fromkeys(range(200), 0)
    for milliseconds in range(1, 10_001):
        counts[bucket_of(milliseconds / 1000)] += 1
    for share in (0.01, 0.5, 0.95, 0.99):
        assert percentile(counts, share) == pytest.approx(10 * share, rel=0.095)
