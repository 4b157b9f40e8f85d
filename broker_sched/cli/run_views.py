"""Runs for a terminal, and as Mermaid."""

import click

from broker_sched.cli import output
from broker_sched.cli.output import Data

_FILLS = {"succeeded": "#b7e4c7", "failed": "#f5b7b1", "running": "#aed6f1", "retrying": "#f9e79f"}


def show_runs(runs: list[Data]) -> None:
    rows = [(r["id"], r["state"], output.short_time(r["submitted_at"]), r["name"]) for r in runs]
    output.table(("id", "state", "submitted", "workflow"), rows)


def show_run(run: Data) -> None:
    output.fields(
        {name: run[name] for name in ("id", "name", "state", "key", "schedule")}
        | {"params": output.data(run["params"]) if run["params"] else None}
        | {name: output.exact_time(run[f"{name}_at"]) for name in ("submitted", "finished")}
        | {"trace": run["trace_id"], "jobs": output.counts(run["counts"])}
    )
    if steps := sorted(run["steps"], key=lambda step: step["level"]):
        click.echo()
        rows = [(s["level"], s["name"], s["state"], s["task"], _names(s["after"])) for s in steps]
        output.table(("level", "step", "state", "task", "after"), rows, [_note(s) for s in steps])


def mermaid(run: Data) -> str:
    nodes = {step["name"]: f"s{index}" for index, step in enumerate(run["steps"])}
    lines = ["flowchart LR"]
    for step in run["steps"]:
        label = "".join(c if c.isalnum() or c in " ._-" else f"#{ord(c)};" for c in step["name"])
        times = f" x{sum(step['items'].values())}" if step["items"] else ""
        lines.append(f'    {nodes[step["name"]]}["{label}{times}"]:::{step["state"]}')
    lines += [f"    {nodes[p]} --> {nodes[s['name']]}" for s in run["steps"] for p in s["after"]]
    for state in sorted({step["state"] for step in run["steps"]}):
        lines.append(f"    classDef {state} fill:{_FILLS.get(state, '#e5e5e5')},color:#000")
    return "\n".join(lines)


def _names(names: list[str]) -> str | None:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if names[5:] else "") or None


def _note(step: Data) -> str | None:
    if step["state"] in ("failed", "retrying"):
        return output.error_of(step)
    if step["items"]:
        return output.counts(step["items"])
    return output.data(step["result"], 100) if step["result"] is not None else None
