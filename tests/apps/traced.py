"""The sample app, and tasks that make spans and jobs of their own."""

import os

from opentelemetry import baggage, trace
from sample import ONCE, app, noop

tracer = trace.get_tracer("traced")


def query():
    with tracer.start_as_current_span("query"):
        return [os.getpid(), baggage.get_baggage("tenant")]


app.task(name="query.thread")(query)
app.task(name="query.process", executor="process")(query)


@app.task(name="query.asyncio")
async def query_async():
    return query()


@app.durable(name="lasts")
def lasts(steps):
    steps.sleep("nap", 0.01)
    steps.call("child", noop.prepare())
    return steps.run("query", query)


@app.task(name="submits")
def submits():
    return noop.submit().id


@app.task(name="connects", retry=ONCE)
def connects(url, password):
    raise ConnectionError(f"no answer from {url}")
