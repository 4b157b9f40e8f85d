"""A Celery project that knows nothing of broker-sched, and writes down what it can observe."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from celery import Celery, Task, chain, chord, group, shared_task, signals
from celery.contrib.abortable import AbortableTask
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from celery.worker.control import inspect_command
from celery.worker.request import Request
from kombu import Exchange, Queue
from kombu.common import Broadcast

FOLDER = Path(os.environ["LAB"])
SITE = os.environ["SHOP_SITE"]
"""Every name in the broker begins with it, so that several copies can share one."""
TYPE = {"x-queue-type": os.environ.get("SHOP_QUEUE_TYPE") or os.environ["BROKER_SCHED_QUEUE_TYPE"]}

app = Celery("shop", broker=os.environ["BROKER_SCHED_URL"], backend=os.environ["SHOP_BACKEND"])
app.conf.update(
    task_default_queue=f"{SITE}.main",
    task_queues=[
        Queue(f"{SITE}.main", Exchange(f"{SITE}.main"), f"{SITE}.main", queue_arguments=TYPE),
        Queue(f"{SITE}.feeds", Exchange(f"{SITE}.topics", "topic"), "feed.#", max_priority=9),
        Broadcast(f"{SITE}.all"),
    ],
    task_routes={"feeds.*": {"queue": f"{SITE}.feeds", "routing_key": "feed.import"}},
    task_annotations={"annotated": {"colour": "red"}},
    control_exchange=SITE,
    accept_content=["json", "pickle"],
    result_chord_retry_interval=0.2,
    worker_timer_precision=0.1,
)
app.conf.update(json.loads(os.environ.get("SHOP_SETTINGS", "{}")))


def note(kind, **fields):
    with (FOLDER / "ledger").open("a") as ledger:
        ledger.write(json.dumps({"kind": kind, "pid": os.getpid(), **fields}, default=repr) + "\n")


def seen(request, what, task_id=None):
    """Two messages of one task id may run at once, so each has a history of its own."""
    message = f"{request.get('retries') or 0}/{request.get('replaced_task_nesting') or 0}"
    note("seen", id=task_id or request.get("id"), message=message, what=what)


@signals.task_received.connect(weak=False)
def _(request, **_):
    seen(request.request_dict, "received")


@signals.task_prerun.connect(weak=False)
def _(task, args, kwargs, **_):
    seen(task.request, f"prerun {task.name}")


@signals.task_postrun.connect(weak=False)
def _(task, state, **_):
    seen(task.request, f"postrun {state}")


@signals.task_success.connect(weak=False)
def _(sender, **_):
    seen(sender.request, "success")


@signals.task_retry.connect(weak=False)
def _(request, reason, **_):
    seen(request, f"retry {reason.exc!r}")


@signals.task_failure.connect(weak=False)
def _(sender, task_id, exception, args, **_):
    seen(sender.request, f"failure {type(exception).__name__} {list(args)}", task_id)


@signals.task_revoked.connect(weak=False)
def _(request, terminated, expired, **_):
    seen(request, f"revoked terminated={terminated} expired={expired}")


@signals.task_unknown.connect(weak=False)
def _(name, id, **_):
    seen({}, f"unknown {name}", id)


@signals.task_rejected.connect(weak=False)
def _(message, **_):
    seen(message.headers, "rejected")


def _note_worker_signal(signal, **_):
    note("worker", signal=signal.name)


for _name in [
    "celeryd_init",
    "worker_init",
    "after_setup_logger",
    "after_setup_task_logger",
    "celeryd_after_setup",
    "worker_process_init",
    "worker_ready",
    "worker_shutting_down",
    "worker_process_shutdown",
    "worker_shutdown",
]:
    getattr(signals, _name).connect(_note_worker_signal)


@inspect_command()
def colour(state, **_):
    return state.app.tasks["annotated"].colour


@shared_task(name="add")
def add(x, y):
    return x + y


@app.task(name="echo")
def echo(*args, **kwargs):
    return [args, kwargs]


@app.task(name="types")
def types(*values):
    return [repr(value) for value in values]


@app.task(name="node")
def node(*inputs, label, fails=False):
    """A step of a random canvas. Its result shows all that has led to it."""
    note("node", label=label, inputs=inputs)
    if fails:
        raise ValueError(label)
    return f"{label}({json.dumps(inputs).replace(chr(34), '')})"


@app.task(name="node.replaced", bind=True)
def replaced_node(self, *inputs, by):
    return self.replace(app.signature(by).clone(inputs))


@app.task(name="node.retried", bind=True)
def retried_node(self, *inputs, label):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return node(*inputs, label=label)


@app.task(name="fail")
def fail(*args):
    raise KeyError("no such order")


@app.task(name="expected", throws=(KeyError,))
def expected():
    raise KeyError("as expected")


@app.task(name="request", bind=True)
def request(self, *args):
    fields = "args kwargs retries is_eager called_directly timelimit shadow headers stamps"
    found = {name: getattr(self.request, name) for name in fields.split()}
    return found | {
        "delivery_info": self.request.delivery_info,
        "is_root": self.request.root_id == self.request.id,
        "has_parent": bool(self.request.parent_id),
        "has": [bool(self.request.get(name)) for name in ("eta", "expires", "reply_to", "group")],
        "correlated": self.request.correlation_id == self.request.id,
        "properties": sorted(self.request.properties),
        "hostname": "@" in self.request.hostname,
    }


app.task(name="feeds.request", bind=True)(request.run.__func__)


@app.task(name="annotated", bind=True)
def annotated(self):
    return self.colour


@app.task(name="now")
def now():
    return time.time()


@app.task(name="flaky", bind=True, max_retries=2, default_retry_delay=0.1)
def flaky(self, succeeds_at):
    if self.request.retries < succeeds_at:
        raise self.retry(exc=ConnectionError(self.request.retries))
    return self.request.retries


@app.task(name="auto", bind=True, autoretry_for=(OSError,), dont_autoretry_for=(PermissionError,))
def auto(self, kind):
    self.default_retry_delay = 0.1
    if not self.request.retries:
        raise {"os": OSError, "permission": PermissionError}[kind](kind)
    return "recovered"


@app.task(name="ignored", bind=True)
def ignored(self):
    self.update_state(state="PARKED", meta={"until": "later"})
    raise Ignore


@app.task(name="requeued", bind=True, acks_late=True)
def requeued(self):
    if not self.request.delivery_info["redelivered"]:
        raise Reject("once more", requeue=True)
    return "redelivered"


@app.task(name="rejected", acks_late=True)
def rejected():
    raise Reject("never", requeue=False)


@app.task(name="replaced", bind=True)
def replaced(self, x, by):
    return self.replace(
        {
            "task": add.s(x, 1),
            "chain": chain(add.s(x, 1), add.s(10)),
            "group": group(add.s(x, 1), add.s(x, 2)),
            "chord": chord([add.s(x, 1), add.s(x, 2)], echo.s()),
        }[by]
    )


@app.task(name="parent")
def parent():
    return request.delay().id


@app.task(name="waits_for_child")
def waits_for_child():
    return add.delay(1, 1).get()


@app.task(name="gated", bind=True, track_started=True)
def gated(self, gate, progress=False):
    if progress:
        self.update_state(state="PROGRESS", meta={"done": 1})
    note("start", label=gate)
    while not (FOLDER / f"gate-{gate}").exists():
        time.sleep(0.02)
    return gate


@app.task(name="abortable", bind=True, base=AbortableTask)
def abortable(self):
    note("start", label="abortable")
    while not self.is_aborted():
        time.sleep(0.05)
    return "aborted"


@app.task(name="sleeper")
def sleeper(label=None):
    note("start", label=label)
    try:
        time.sleep(120)
    except SoftTimeLimitExceeded:
        return "cleaned up"
    finally:
        note("finally", label=label)


def until_accepted(task_id):
    """Celery's pool runs a task again whose process died before the pool heard of its start."""
    inspect = app.control.inspect(timeout=60, limit=1)
    while not any(
        found[task_id][0] == "active" for found in inspect.query_task(task_id).values() if found
    ):
        time.sleep(0.05)


@app.task(name="crash", time_limit=60)
def crash(task_id=None):
    until_accepted(task_id or crash.request.id)
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(name="crash_once", bind=True, time_limit=60, acks_late=True, reject_on_worker_lost=True)
def crash_once(self):
    return "survived" if self.request.delivery_info["redelivered"] else crash(self.request.id)


@app.task(name="exits")
def exits():
    until_accepted(exits.request.id)
    sys.exit(3)


@app.task(name="unserializable")
def unserializable():
    return object()


@app.task(name="quiet", ignore_result=True)
def quiet(label):
    note("start", label=label)
    return "unseen"


@app.task(name="limited", rate_limit="20/s")
def limited(x):
    return x


@app.task(name="rare", rate_limit="1/h")
def rare(x):
    return x


@app.task(name="login")
def login(user, password):
    note("start", label=user)
    if not (FOLDER / "gate-login").exists():
        raise PermissionError(user)
    return "welcome"


@app.task(name="on_error")
def on_error(request, error, traceback):
    seen(request, f"errback {type(error).__name__}")


class Watched(Request):
    def on_timeout(self, soft, timeout):
        seen(self.request_dict, f"Request.on_timeout soft={soft} {timeout}")
        super().on_timeout(soft, timeout)


class Hooks(Task):
    Request = Watched

    def __call__(self, *args, **kwargs):
        seen(self.request, "__call__")
        return super().__call__(*args, **kwargs)

    def before_start(self, task_id, args, kwargs):
        seen(self.request, "before_start", task_id)

    def on_success(self, result, task_id, args, kwargs):
        seen(self.request, f"on_success {result}", task_id)

    def on_failure(self, error, task_id, args, kwargs, info):
        seen(self.request, f"on_failure {type(error).__name__}", task_id)

    def on_retry(self, error, task_id, args, kwargs, info):
        seen(self.request, "on_retry", task_id)

    def after_return(self, state, result, task_id, args, kwargs, info):
        seen(self.request, f"after_return {state}", task_id)


@app.task(name="hooked", bind=True, base=Hooks)
def hooked(self, does):
    if does == "retry" and not self.request.retries:
        raise self.retry(countdown=0)
    if does == "hang":
        time.sleep(120)
    return 1 / (does != "fail") if self.request.id else "lost its request"
