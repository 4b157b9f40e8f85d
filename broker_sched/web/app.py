"""Builds the web app from its routes, middleware and error handlers."""

from fastapi import FastAPI, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from broker_sched.model.errors import RequestFailed
from broker_sched.web import api, dashboard, health, openapi, timed_calls
from broker_sched.web.access import AccessControl
from broker_sched.web.body_limit import BodyLimit
from broker_sched.web.bridge import Bridge
from broker_sched.web.errors import error_response
from broker_sched.web.logins import Logins


def make_app(bridge: Bridge) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.bridge = bridge
    app.state.logins = Logins(bridge)
    app.add_middleware(BodyLimit, settings=bridge.settings)
    app.add_middleware(AccessControl, logins=app.state.logins)
    app.add_exception_handler(RequestFailed, error_response)
    app.add_exception_handler(HTTPException, error_response)
    app.add_exception_handler(ClientDisconnect, lambda request, error: Response(status_code=400))
    for part in (health, api, timed_calls, openapi):
        app.include_router(part.router)
    dashboard.install(app)
    return app
