"""Trades a token for a login, and ends it."""

from fastapi import APIRouter, Request, Response

from broker_sched.web.dashboard.forms import read_form
from broker_sched.web.dashboard.rendering import page, redirect

router = APIRouter()


@router.get("/login")
async def login_form(request: Request) -> Response:
    target = request.query_params.get("next", "/")
    if not request.state.needs_token:
        return redirect(request, target)
    return page(request, "login", next=target)


@router.post("/login")
async def log_in(request: Request) -> Response:
    form = await read_form(request)
    response = redirect(request, form.get("next", "/"))
    if request.app.state.logins.log_in(request, response, form.get("token", "")):
        return response
    return page(request, "login", 401, next=form.get("next", "/"), is_wrong=True)


@router.post("/logout")
async def log_out(request: Request) -> Response:
    response = redirect(request, "/login")
    await request.app.state.logins.log_out(request, response)
    return response
