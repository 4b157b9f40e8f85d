"""What the settings name by its path."""

from broker_sched import App, Blueprint
from broker_sched.hooks import hookimpl

reports = Blueprint()


@reports.task
def report() -> str:
    return "reported"


def make_app(name, **options):
    return App(f"{name} by a factory", **options)


class Stamp:
    @hookimpl
    def before_submit(self, submission):
        submission.job.description = "stamped"
