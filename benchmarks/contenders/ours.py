from benchmarks.contenders.stopwatch import tick
from broker_sched import App

app = App()


@app.task(name="noop")
def noop():
    tick()


@app.task(name="noop.async")
async def noop_async():
    tick()


@app.task(name="nothing")
def nothing(*args):
    pass
