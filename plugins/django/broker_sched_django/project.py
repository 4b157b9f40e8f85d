"""The project's one `App`."""

from broker_sched_django import conf, connections, discovery

app = conf.make_app()
app.on_worker_start(connections.install_default_executor)


@app.on_load
def _find_tasks() -> None:
    modules = discovery.import_modules()
    if conf.HAS_TASKS_API:
        from broker_sched_django.backend import register_all

        register_all(modules)
