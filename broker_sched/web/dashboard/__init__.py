"""The dashboard: pages and forms over the same operations as the API."""

from pathlib import Path

from fastapi import Depends, FastAPI
from starlette.staticfiles import StaticFiles

from broker_sched.web.dashboard import (
    actions,
    bulk,
    edits,
    fleet_pages,
    job_pages,
    login,
    rendering,
    run_pages,
    submitting,
    troubles,
)


def install(app: FastAPI) -> None:
    app.state.error_page = rendering.error_page
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    app.include_router(login.router)
    # `actions` comes last, since it takes any `/do/OP`.
    for part in (job_pages, run_pages, fleet_pages, bulk, edits, submitting, actions):
        app.include_router(part.router, dependencies=[Depends(troubles.look_for)])
