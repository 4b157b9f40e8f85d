"""The OpenAPI document, made from the routes and the operations' own types."""

import functools
import re
from typing import Any

import msgspec
from fastapi import APIRouter, Response

from broker_sched.hooks.loading import version
from broker_sched.protocol.requests import OPERATIONS
from broker_sched.web.api import json_response
from broker_sched.web.errors import STATUSES, Refused
from broker_sched.web.routes import BASE, ROUTES, Route
from broker_sched.web.timed_calls import TimedCall, TimedCallStatus

Schema = dict[str, Any]

router = APIRouter()


@router.get("/openapi.json")
async def openapi() -> Response:
    return json_response(document())


@functools.cache
def document() -> Schema:
    routed = [OPERATIONS[route.op] for route in ROUTES]
    structs = [struct for op in routed for struct in (op.params, op.result)]
    _, schemas = msgspec.json.schema_components(
        [*structs, Refused, TimedCall, TimedCallStatus], ref_template="#/components/schemas/{name}"
    )
    paths: dict[str, Schema] = {}
    for route in ROUTES:
        paths.setdefault(BASE + route.path, {})[route.method.lower()] = _describe_route(
            route, schemas
        )
    timed = {"tags": ["timed calls"], "responses": _responses(200, TimedCallStatus)}
    body = {"required": True, "content": _json(_ref(TimedCall))}
    task_id = {"name": "task_id", "in": "query", "required": True, "schema": {"type": "string"}}
    paths["/schedule"] = {"post": timed | {"summary": "Call a URL later", "requestBody": body}}
    paths["/status"] = {"get": timed | {"summary": "Get a timed call", "parameters": [task_id]}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "broker-sched", "version": version()},
        "paths": paths,
        "security": [{"token": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


_IN_BRACKETS: dict[str, Any] = {"style": "deepObject", "explode": True}


def _describe_route(route: Route, schemas: Schema) -> Schema:
    spec = OPERATIONS[route.op]
    params_schema = schemas[spec.params.__name__]
    in_path = re.findall(r"{(\w+)}", route.path)
    # A task and a key are another way to name a job, which a path with an id does not need.
    left_out = [*in_path, "task", "key"] if in_path else []
    fields = {
        name: schema for name, schema in params_schema["properties"].items() if name not in left_out
    }
    text = {"type": "string", "minLength": 1}
    parameters = [{"name": n, "in": "path", "required": True, "schema": text} for n in in_path]
    operation = {
        "operationId": route.op.replace(".", "_"),
        "summary": route.summary,
        "tags": [route.op.partition(".")[0]],
        "parameters": parameters,
        "responses": _responses(route.status, spec.result),
    }
    if not route.has_body:
        parameters += [
            {"name": n, "in": "query", "schema": s} | (_IN_BRACKETS if n == "meta" else {})
            for n, s in fields.items()
        ]
    elif fields:
        if route.body_param:
            body = fields[route.body_param]
        elif in_path:
            required = [name for name in params_schema["required"] if name in fields]
            body = params_schema | {"properties": fields, "required": required}
        else:
            body = _ref(spec.params)
        operation["requestBody"] = {"required": True, "content": _json(body)}
    return operation


def _responses(status: int, result: type) -> Schema:
    errors = {
        str(number): {"description": code, "content": _json(_ref(Refused))}
        for code, number in STATUSES.items()
    }
    return {str(status): {"description": "done", "content": _json(_ref(result))}} | errors


def _ref(struct: type) -> Schema:
    return {"$ref": f"#/components/schemas/{struct.__name__}"}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}
