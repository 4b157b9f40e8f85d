"""The routes, and what goes around them."""

from fastapi import FastAPI

from broker_sched.web import health
from broker_sched.web.bridge import Bridge


def make_app(bridge: Bridge) -> FastAPI:
    app = FastAPI(title="broker-sched", docs_url=None, redoc_url=None)
    app.state.bridge = bridge
    app.include_router(health.router)
    return app
