"""Trades a token for a cookie."""

from fastapi import APIRouter, Request, Response

from broker_sched.web import access
from broker_sched.web.dashboard.forms import read_form
from broker_sched.web.dashboard.rendering import page, redirect

router = APIRouter()


@router.get("/login")
async def login_form(request: Request) -> Response:
    target = request.query_params.get("next", "/")
    return page(request, "login", next=target) if request.state.needs_token else redirect(target)


@router.post("/login")
async def log_in(request: Request) -> Response:
    form = await read_form(request)
    response = redirect(form.get("next", "/"))
    if access.log_in(request, response, form.get("token", "")):
        return response
    return page(request, "login", 401, next=form.get("next", "/"), is_wrong=True)


@router.post("/logout")
async def log_out() -> Response:
    response = redirect("/login")
    access.log_out(response)
    return response
