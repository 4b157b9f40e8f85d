"""`broker-sched plugins`."""

import sys

import click

from broker_sched.cli import options


@click.command()
@click.argument("app", required=False)
@options.as_json
def plugins(app: str | None, as_json: bool) -> None:
    """List plugins with their hooks and executors. Exits with 1 if one is broken.

    With APP, it takes the app's settings and adds its own plugins.
    """
    from broker_sched.cli import output
    from broker_sched.hooks.loading import Plugins
    from broker_sched.model.errors import nearest

    loaded = options.configured(app)
    found = Plugins(loaded._settings, loaded._registry.plugins).found
    listed = [
        {"name": p.name, "package": p.package, "version": p.version}
        | {"state": "disabled" if p.is_disabled else "broken" if p.problem else "active"}
        | {"hooks": p.hooks, "executors": list(p.executors), "problem": p.problem}
        for p in found
    ]
    if as_json:
        output.print_json(listed)
    else:
        rows = [
            (
                p.name,
                p.version,
                entry["state"],
                ", ".join(p.executors) or None,
                ", ".join(p.hooks) or None,
            )
            for p, entry in zip(found, listed, strict=True)
        ]
        header = "plugin", "version", "state", "executors", "hooks"
        output.table(header, rows, [p.problem and f"It {p.problem}" for p in found])
    names = [plugin.name.lower() for plugin in found]
    for name in set(loaded._settings.disabled_plugins) - set(names):
        output.say(
            f"DISABLED_PLUGINS names no plugin with {name!r}{nearest(name, names)}", err=True
        )
    if any(plugin.problem for plugin in found):
        sys.exit(1)
