"""The app of a worker that is given none. It has only the built-in tasks."""

from broker_sched.app import App

app = App("broker-sched")
