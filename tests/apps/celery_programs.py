"""Programs that use `celery_shop`, by the sections of Celery's user guide.

Run as a script, it prints what each has observed. That must not depend on whose worker is running.
"""

import json
import os
import random
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import celery_shop as shop
from celery import chain, chord, group
from celery.backends import rpc
from celery.exceptions import TimeoutError as NoResultInTime
from celery_shop import add, app, echo, fail

SECONDS = 60
KILLED = "postrun None"
"""Celery's process sends this while it is being killed, if it is quick enough."""
PROGRAMS = {}
BACKEND = os.environ["SHOP_BACKEND"].partition(":")[0]


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def unless_rpc(function):
    """That backend has no chords, and tells only the sender of a task about it."""
    return function if BACKEND == "rpc" else program(function)


def until(condition):
    deadline = time.monotonic() + SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)
    return value


def noted(kind, **fields):
    lines = (shop.FOLDER / "ledger").read_text().split("\n")[:-1]
    return [e for e in map(json.loads, lines) if e["kind"] == kind and fields.items() <= e.items()]


def history(result, without=None):
    """A placeholder for the signals and handlers of a task id. The test fills it in at the end."""
    return {"history of": result.id, "without": without}


def value(result):
    try:
        return result.get(SECONDS, interval=0.1)
    except NoResultInTime:
        raise
    except Exception as error:
        return f"raised {type(error).__name__}"


def outcome(result, without=None):
    return [value(result), result.state, history(result, without)]


# Tasks


@program
def success_and_failure():
    failed = fail.delay(1)
    return [
        outcome(add.delay(2, 3)),
        outcome(failed),
        repr(failed.result),
        "no such order" in failed.traceback,
        outcome(shop.expected.delay()),
        outcome(app.send_task("add", (1,))),
        outcome(shop.unserializable.delay()),
    ]


@program
def the_request():
    options = {"headers": {"tenant": 7, "ratio": 0.1}, "shadow": "other", "priority": 3}
    return [
        value(shop.request.delay(1)),
        value(shop.request.apply_async(countdown=0.3, expires=600, time_limit=50.5, **options)),
    ]


@program
def retries():
    started = [
        shop.flaky.delay(2),
        shop.flaky.delay(3),
        *map(shop.auto.delay, ["os", "permission"]),
    ]
    return list(map(outcome, started))


@program
def custom_classes():
    return [outcome(shop.hooked.delay(does)) for does in ("succeed", "fail", "retry")]


@program
def custom_states():
    """No `get` comes first, since with rpc:// its consumer would take the states from a poll."""
    started = []
    for state in ("STARTED", "PROGRESS"):
        started.append(shop.gated.delay("states", progress=state == "PROGRESS"))
        until(lambda state=state: started[-1].state == state)
    (shop.FOLDER / "gate-states").touch()
    return list(map(outcome, started))


@unless_rpc
def ignoring():
    result = shop.ignored.delay()
    until(lambda: noted("seen", id=result.id, what="postrun IGNORED"))
    return [result.state, result.info, history(result)]


@program
def rejects():
    rejected = shop.rejected.delay()
    until(lambda: noted("seen", id=rejected.id, what="postrun REJECTED"))
    return [outcome(shop.requeued.delay()), history(rejected)]


@program
def ignored_results():
    result = shop.quiet.delay("quiet")
    until(lambda: noted("seen", id=result.id, what="postrun SUCCESS"))
    return [result.state, history(result)]


@program
def annotations():
    return value(shop.annotated.delay())


@program
def waiting_inside_a_task():
    return outcome(shop.waits_for_child.delay())


@unless_rpc
def parents_and_children():
    parent = shop.parent.delay()
    return [value(app.AsyncResult(value(parent))), len(parent.children)]


@unless_rpc
def abortable():
    result = shop.abortable.delay()
    until(lambda: noted("start", label="abortable"))
    result.abort()
    return until(lambda: result.state == "SUCCESS" and result.result)


@program
def unknown_tasks():
    return outcome(app.send_task("nobody.knows"))


# Calling tasks


@program
def countdown_and_eta():
    began = time.time()
    later = shop.now.apply_async(countdown=1)
    dated = shop.now.apply_async(eta=datetime.now(UTC) + timedelta(seconds=1))
    past = add.apply_async((1, 1), eta=datetime(2001, 1, 1, tzinfo=UTC))
    return [value(later) >= began + 1, value(dated) >= began + 1, history(later), outcome(past)]


@program
def expiry():
    # With `expires=`, the broker would drop the message if a busy worker came late for it.
    expires = (datetime.now(UTC) + timedelta(seconds=1)).isoformat()
    eta = datetime.now(UTC) + timedelta(seconds=2)
    result = add.apply_async((1, 1), eta=eta, headers={"expires": expires})
    return outcome(result, without="received")


@program
def serializers():
    values = uuid.UUID(int=7), Decimal("1.10"), datetime(2020, 1, 2, tzinfo=UTC), b"\xff", 2**70
    texts = "é\0𝄞", "\ud800", float("nan"), {"deep": json.loads("[" * 80 + "]" * 80)}
    return [
        value(shop.types.delay(*values, 0.1, {"a": (1, None)})),
        [value(shop.types.apply_async([each], argsrepr="x")) for each in texts],
        value(shop.types.apply_async([{1}, *values], serializer="pickle")),
        value(shop.types.apply_async([{1}], serializer="pickle", countdown=0.2)),
        value(echo.apply_async(["x" * 200_000], compression="zlib")) == [["x" * 200_000], {}],
        value(echo.apply_async(["secret"], {"card": "4242"}, kwargsrepr="{'card': '***'}")),
    ]


@program
def a_serializer_that_is_not_accepted():
    result = echo.apply_async([1], serializer="yaml")
    until(lambda: noted("seen", id=result.id))
    return [result.state, history(result)]


@program
def protocol_1():
    task_id = str(uuid.uuid4())
    with app.producer_or_acquire() as producer:
        app.backend.on_task_call(producer, task_id)
        message = app.amqp.as_task_v1(
            task_id, "add", (4, 5), countdown=0.2, reply_to=app.thread_oid
        )
        app.amqp.send_task_message(producer, "add", message)
    return outcome(app.AsyncResult(task_id))


@program
def one_id_sent_twice():
    task_id, eta = f"twice-{shop.SITE}", datetime.now(UTC) + timedelta(seconds=1)
    for options in ({}, {}, {"eta": eta}, {"eta": eta}):
        shop.quiet.apply_async(["twice"], task_id=task_id, **options)
    return until(lambda: len(noted("start", label="twice")) == 4)


@program
def links():
    linked = add.s(1).set(task_id=f"linked-{shop.SITE}", reply_to=app.thread_oid)
    add.apply_async((1, 1), link=linked)
    failed = fail.apply_async(link_error=shop.on_error.s())
    return [outcome(app.AsyncResult(linked.id)), outcome(failed)]


# Routing


@program
def routes():
    topic = {"exchange": f"{shop.SITE}.topics", "exchange_type": "topic", "routing_key": "feed.x"}
    return [
        value(app.send_task("feeds.request", priority=8)),
        value(shop.request.apply_async(**topic)),
        outcome(shop.flaky.apply_async([1], **topic)),
        outcome(add.apply_async((1, 2), queue=f"{shop.SITE}.all")),
    ]


# Canvas


@program
def chains_and_groups():
    broken = chain(add.s(1, 1), fail.s(), add.s(1)).on_error(shop.on_error.s())()
    return [
        outcome(chain(add.s(1, 1), add.s(2), echo.si("immutable"), echo.s())()),
        value(group(add.s(i, i) for i in range(5))()),
        value(group(add.s(1, 1), fail.s())()),
        outcome(broken.parent),
        value(add.starmap([(1, 2), (3, 4)]).delay()),
        value(echo.map([1, 2]).delay()),
        value(add.chunks(zip(range(5), range(5), strict=True), 2)()),
    ]


@unless_rpc
def chords():
    def body_alone(result):
        """With its parents, `get` raises their error or the body's, whichever it sees first."""
        return app.AsyncResult(result.id)

    body = echo.s().on_error(shop.on_error.s())
    return [
        outcome(chord([add.s(i, i) for i in range(8)], echo.s())()),
        outcome(body_alone(chord([add.s(1, 1), fail.s()], body)())),
        value(chord([add.s(1, 1), shop.flaky.s(1), shop.limited.s(3)], echo.s())()),
        value(body_alone(chord([add.s(1, 1), shop.sleeper.s().set(time_limit=0.5)], echo.s())())),
    ]


@unless_rpc
def replacing():
    kinds = ("task", "chain", "group", "chord")
    return [
        [value(shop.replaced.delay(1, by)) for by in kinds],
        [value((add.s(1, 1) | shop.replaced.s(by) | echo.s())()) for by in kinds],
        value(chord([shop.replaced.s(1, by) for by in kinds], echo.s())()),
        outcome(shop.replaced.delay(1, "task")),
    ]


@program
def stamps():
    canvas = chain(add.s(1, 1), shop.request.s())
    canvas.stamp(batch="b-17")
    return value(canvas())


def random_canvas(rng, labels, depth):
    label = f"{labels[0]}.{len(labels)}"
    labels.append(label)
    kind = rng.choice(["chain", "group", "chord", "replace", "task"] if depth else ["task"])

    def parts():
        return [random_canvas(rng, labels, rng.randrange(depth)) for _ in range(rng.randint(2, 3))]

    if kind == "chain":
        return chain(*parts())
    if kind == "group":
        return group(parts())
    if kind == "chord":
        return chord(parts(), shop.node.s(label=label))
    if kind == "replace":
        return shop.replaced_node.s(by=chain(shop.node.s(label=label), *parts()))
    leaf = rng.choice([shop.node] * 4 + [shop.retried_node]).s(label=label)
    return leaf.set(**rng.choice([{}] * 4 + [{"countdown": 0.1}, {"immutable": True}]))


@unless_rpc
def random_canvases():
    first, count = map(int, os.environ.get("SHOP_SEEDS", "0 8").split())
    started = []
    for seed in range(first, first + count):
        canvas = random_canvas(random.Random(seed), [f"s{seed}"], depth=3)
        end = shop.node.s(label=f"s{seed}.end", fails=seed % 4 == 3)
        started.append((shop.node.s(label=f"s{seed}") | canvas | end).apply_async())
    return list(map(value, started))


# Workers


@program
def time_limits():
    started = [
        shop.sleeper.apply_async(soft_time_limit=0.5),
        shop.sleeper.apply_async(["hard"], time_limit=1, link_error=shop.on_error.s()),
        shop.hooked.apply_async(["hang"], time_limit=1),
    ]
    return [[*outcome(each, without=KILLED), repr(each.result)] for each in started]


@program
def lost_processes():
    return list(map(outcome, [shop.crash.delay(), shop.crash_once.delay(), shop.exits.delay()]))


@program
def rate_limits():
    return [value(each) for each in [shop.limited.delay(x) for x in range(3)]]


@program
def revoking():
    early_id = f"early-{shop.SITE}"
    app.control.revoke(early_id, reply=True, limit=1, timeout=SECONDS)
    app.control.revoke_by_stamped_headers({"order": "17"}, reply=True, limit=1, timeout=SECONDS)
    stamped = add.s(1, 1).set(time_limit=60)
    stamped.stamp(order="17")
    results = [add.apply_async((1, 1), task_id=early_id), stamped.delay()]
    results.append(add.apply_async((1, 1), countdown=5))
    results[-1].revoke()
    for result in results:
        until(
            lambda result=result: any("revoked" in e["what"] for e in noted("seen", id=result.id))
        )
    return [outcome(result, without="received") for result in results]


@program
def terminating():
    result = shop.sleeper.apply_async(["doomed"], time_limit=100)
    until(lambda: noted("start", label="doomed"))
    inspect = app.control.inspect(timeout=SECONDS, limit=1)

    def once_active():  # Celery's worker may hear of the start after the task has noted it.
        found = [each[result.id] for each in inspect.query_task(result.id).values() if each]
        return found and found[0][0] == "active" and found[0]

    state, info = until(once_active)
    result.revoke(terminate=True)
    return [state, info["args"], outcome(result, without=KILLED)]


@program
def remote_control():
    inspect = app.control.inspect(timeout=SECONDS, limit=1)
    replies = [inspect.ping(), inspect.registered(), inspect._request("colour")]
    (queues,) = inspect.active_queues().values()
    return [[*reply.values()] for reply in replies] + sorted(q["exchange"]["name"] for q in queues)


def run_all(names):
    """Gives each program its own thread, since rpc:// names a reply queue after the thread."""
    all_have_a_thread = threading.Barrier(len(names))

    def run(name):
        all_have_a_thread.wait()
        try:
            return PROGRAMS[name]()
        except Exception as error:
            return {"did not finish": repr(error)}

    with ThreadPoolExecutor(len(names)) as threads:
        return dict(zip(names, threads.map(run, names), strict=True))


if __name__ == "__main__":
    app.set_default()
    # Or each `get` would end by deleting the thread's reply queue, with other results on the way.
    rpc.ResultConsumer.cancel_for = lambda *_: None
    print(json.dumps(run_all(sys.argv[1:] or list(PROGRAMS))), flush=True)
    os._exit(0)  # Celery's results unsubscribe as they are collected, with their threads gone.
