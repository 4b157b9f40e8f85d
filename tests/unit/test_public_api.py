import ast
import importlib

import pytest

from tests.released import surface
from tests.support.lab import ROOT

PUBLIC = ("broker_sched", "broker_sched.hooks", "broker_sched.testing")
PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))


def test_the_public_surface_changes_only_on_purpose():
    """A line may be added, or gain an optional parameter. None may go."""
    assert surface.text().splitlines() == surface.FILE.read_text().splitlines()


@pytest.mark.parametrize("folder", PLUGINS, ids=lambda folder: folder.name)
def test_a_plugin_uses_only_the_public_api(folder):
    used = set()
    for file in folder.glob("broker_sched_*/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                used |= {(node.module, alias.name) for alias in node.names}
            elif isinstance(node, ast.Import):
                used |= {(alias.name, None) for alias in node.names}
    ours = {(module, name) for module, name in used if module.split(".")[0] == "broker_sched"}
    public = {(m, name) for m in PUBLIC for name in importlib.import_module(m).__all__}
    assert ours
    assert ours <= public
