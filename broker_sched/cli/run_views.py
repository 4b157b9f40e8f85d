"""Runs for a terminal, and as Mermaid."""

import click

from broker_sched.cli import output
from broker_sched.cli.output import Data

_FILL_COLOURS = {
    "succeeded": "#b7e4c7",
    "failed": "#f5b7b1",
    "running": "#aed6f1",
    "retrying": "#f9e79f",
}


def show_runs(runs: list[Data]) -> None:
    rows = [(r["id"], r["state"], output.short_time(r["submitted_at"]), r["name"]) for r in runs]
    output.table(("id", "state", "submitted", "workflow"), rows)


def show_run(run: Data) -> None:
    output.fields(
        {name: run[name] for name in ("id", "name", "state", "key", "schedule")}
        | {"params": output.json_text(run["params"]) if run["params"] else None}
        | {name: output.exact_time(run[f"{name}_at"]) for name in ("submitted", "finished")}
        | {"trace": run["trace_id"], "jobs": output.counts_text(run["counts"])}
    )
    if steps := sorted(run["steps"], key=lambda step: step["level"]):
        click.echo()
        header = ("level", "step", "state", "task", "after")
        rows = [
            (step["level"], step["name"], step["state"], step["task"], _first_names(step["after"]))
            for step in steps
        ]
        output.table(header, rows, [_note(step) for step in steps])


def mermaid(run: Data) -> str:
    nodes = {step["name"]: f"s{index}" for index, step in enumerate(run["steps"])}
    lines = ["flowchart LR"]
    for step in run["steps"]:
        item_count = f" x{sum(step['items'].values())}" if step["items"] else ""
        label = _mermaid_escape(step["name"]) + item_count
        lines.append(f'    {nodes[step["name"]]}["{label}"]:::{step["state"]}')
    for step in run["steps"]:
        lines += [f"    {nodes[parent]} --> {nodes[step['name']]}" for parent in step["after"]]
    for state in sorted({step["state"] for step in run["steps"]}):
        fill = _FILL_COLOURS.get(state, "#e5e5e5")
        lines.append(f"    classDef {state} fill:{fill},color:#000")
    return "\n".join(lines)


def _mermaid_escape(text: str) -> str:
    return "".join(c if c.isalnum() or c in " ._-" else f"#{ord(c)};" for c in text)


def _first_names(names: list[str]) -> str | None:
    if len(names) > 5:
        return f"{', '.join(names[:5])} and {len(names) - 5:,} more"
    return ", ".join(names) or None


def _note(step: Data) -> str | None:
    if step["state"] in ("failed", "retrying"):
        return output.error_text(step)
    if step["items"]:
        return output.counts_text(step["items"])
    return output.json_text(step["result"], 100) if step["result"] is not None else None
