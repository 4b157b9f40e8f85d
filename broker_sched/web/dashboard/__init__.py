"""The dashboard: pages and forms over the same operations as the API."""

from pathlib import Path

from fastapi import FastAPI
from starlette.staticfiles import StaticFiles

from broker_sched.web.dashboard import actions, login, pages, rendering


def install(app: FastAPI) -> None:
    app.state.error_page = rendering.error_page
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for part in (pages, actions, login):
        app.include_router(part.router)
