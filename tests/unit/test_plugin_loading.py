import types

from broker_sched.hooks.loading import Plugins
from broker_sched.settings import load_settings


def problems(**functions):
    plugins = Plugins(load_settings(), [types.SimpleNamespace(**functions)])
    return [plugin.problem for plugin in plugins.found if plugin.problem]


def test_a_function_of_a_plugin_may_have_the_name_of_a_later_hook():
    assert problems(activate=print, before_run=print) == []
    assert problems(on_start=print) == [
        "has on_start without @hookimpl, so it would never be called"
    ]
