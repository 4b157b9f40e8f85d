"""Lists the public surface. After adding to it: `python -m tests.released.surface`."""

import importlib
import inspect
import re
from pathlib import Path

import click

from broker_sched.amqp import ladder, topology
from broker_sched.cli.main import main
from broker_sched.hooks import specs
from broker_sched.hooks.loading import HOOKS
from broker_sched.model.states import Reason
from broker_sched.protocol import notices
from broker_sched.protocol.headers import (
    LIMITS,
    OPERATOR,
    ORIGIN,
    PARTS,
    SUBMITTED,
    SUSPENSION,
    WAIT_UNTIL,
    JobHeaders,
)
from broker_sched.protocol.message import anchor
from broker_sched.protocol.requests import OPERATIONS
from broker_sched.settings import Settings
from broker_sched.testing import fixtures
from broker_sched.web import health, routes, timed_calls

FILE = Path(__file__).with_name("surface.txt")
MADE_BY_USERS = {
    "App",
    "AsyncClient",
    "Batch",
    "Blueprint",
    "Capture",
    "Client",
    "Limit",
    "Retry",
    "RetryLater",
    "Workflow",
}


def lines():
    for module in ("broker_sched", "broker_sched.hooks", "broker_sched.testing"):
        for name in importlib.import_module(module).__all__:
            yield from _python(f"{module}.{name}", getattr(importlib.import_module(module), name))
    yield from (f"hook {name}{_parameters(getattr(specs, name))}" for name in HOOKS)
    yield from _commands(main, "command")
    yield from (f"setting {name.upper()}" for name in Settings.model_fields)
    yield from (f"route {r.method} {routes.BASE}{r.path}" for r in routes.ROUTES)
    for route in health.router.routes + timed_calls.router.routes:
        yield f"route {min(route.methods)} {route.path}"
    for op, spec in OPERATIONS.items():
        yield f"operation {op}({', '.join(_new_ones_last(spec.params.__struct_fields__))})"
    yield from (f"reason {reason}" for reason in Reason)
    yield from (
        f"header {name}" for name in JobHeaders(*[9] * len(JobHeaders.__struct_fields__)).to_amqp()
    )
    yield from (
        f"header {name}"
        for name in (SUBMITTED, LIMITS, PARTS, WAIT_UNTIL, SUSPENSION, OPERATOR, ORIGIN)
    )
    yield f"message {anchor('', '').properties}"
    kinds = [value for name, value in vars(notices).items() if name.isupper()]
    yield from (f"notice {kind}" for kind in kinds if isinstance(kind, str))
    yield from (f"fixture {name}" for name in dir(fixtures) if name.startswith("sched_"))
    metrics = inspect.getsource(health)
    yield from (f"metric {name}" for name in re.findall(r'"(broker_sched_\w+)"', metrics))
    names = topology.Names("sched")
    for kind in ("classic", "quorum"):  # A queue's arguments cannot change while it exists.
        core = topology.core(names, ["q"], kind, (4, 2))
        fleet = topology.fleet(names, kind) + topology.fleet(names, kind, streams=False)
        for item in core + fleet + ladder.levels(names) + ladder.high_lane(names):
            arguments = dict(sorted(item.arguments.items()))
            if isinstance(item, topology.Queue):
                yield f"queue {item.name} {arguments}"
            elif isinstance(item, topology.Exchange):
                yield f"exchange {item.name} {item.type} {arguments}"
            else:
                yield f"binding {item.source} {item.destination} {item.routing_key!r} {arguments}"


def _python(name, thing):
    is_made_by_users = inspect.isfunction(thing) or name.rpartition(".")[2] in MADE_BY_USERS
    yield name + (_parameters(thing) if is_made_by_users else "")
    if not inspect.isclass(thing):
        return
    ours = [kind for kind in thing.__mro__ if kind.__module__.startswith("broker_sched")]
    members = {member for kind in ours for member in [*vars(kind), *inspect.get_annotations(kind)]}
    members |= set(re.findall(r"self\.(\w+)(?::.*)? = ", "".join(map(inspect.getsource, ours))))
    for member in members:
        if not member.startswith(("_", "test_", "sched_")):
            value = inspect.getattr_static(thing, member, None)
            yield f"{name}.{member}{_parameters(value) if inspect.isfunction(value) else ''}"


def _parameters(function):
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("=0", "=...")


def _new_ones_last(names):
    """These go by name, so one that joins a group in the middle still shows as a line's growth."""
    of_filter = ("meta", "worker", "step", "fair_key", "fair-key")
    of_filter += ("select", "selection", "outcomes")
    of_job = ("unique", "debounce", "debounce_max", "fair_key")
    is_filter, is_job = {"since", "--since"} & set(names), "debounce" in names
    added = of_filter if is_filter else of_job if is_job else ()
    return sorted(names, key=lambda name: name.removeprefix("--") in added)


def _commands(command, path):
    options = [option for each in command.params for option in each.opts]
    yield " ".join([path, *_new_ones_last(options)])
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from _commands(command.get_command(context, name), f"{path} {name}")


def text():
    return "\n".join(sorted(set(lines()))) + "\n"


if __name__ == "__main__":
    FILE.write_text(text())
