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
    shapes = [shape for op in OPERATIONS.values() for shape in (op.params, op.result)]
    _, schemas = msgspec.json.schema_components(
        [*shapes, Refused, TimedCall, TimedCallStatus], ref_template="#/components/schemas/{name}"
    )
    paths: dict[str, Schema] = {}
    for route in ROUTES:
        paths.setdefault(BASE + route.path, {})[route.method.lower()] = _operation(route, schemas)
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


def _operation(route: Route, schemas: Schema) -> Schema:
    spec = OPERATIONS[route.op]
    whole, in_path = schemas[spec.params.__name__], re.findall(r"{(\w+)}", route.path)
    fields = dict(whole["properties"])
    for name in (*in_path, *(("task", "key") if in_path else ())):  # Other ways to name a job.
        fields.pop(name, None)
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
        parameters += [{"name": n, "in": "query", "schema": s} for n, s in fields.items()]
    elif fields:
        required = [name for name in whole["required"] if name in fields]
        rest = whole | {"properties": fields, "required": required}
        body = fields[route.body_is] if route.body_is else rest if in_path else _ref(spec.params)
        operation["requestBody"] = {"required": True, "content": _json(body)}
    return operation


def _responses(status: int, result: type) -> Schema:
    refusals = {
        str(number): {"description": code, "content": _json(_ref(Refused))}
        for code, number in STATUSES.items()
    }
    return {str(status): {"description": "done", "content": _json(_ref(result))}} | refusals


def _ref(shape: type) -> Schema:
    return {"$ref": f"#/components/schemas/{shape.__name__}"}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}
