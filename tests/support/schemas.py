"""The published JSON Schemas. Write them anew with `python -m tests.support.schemas`."""

import json

import jsonschema
import msgspec

from broker_sched.model.job import Job
from broker_sched.model.schedule import Schedule
from broker_sched.model.status import JobStatus
from broker_sched.model.workflow import WorkflowData
from broker_sched.protocol.events import Event, Reply
from broker_sched.protocol.requests import OPERATIONS, Request, Response
from tests.support.lab import ROOT

FOLDER = ROOT / "docs/schemas"
DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def _plain(shape):
    """msgspec cannot write the default of raw JSON, which stands for an absent field."""
    if not any(field.default == msgspec.Raw() for field in msgspec.structs.fields(shape)):
        return shape
    fields = [
        (f.name, f.type) if f.required else (f.name, f.type, _default(f.default))
        for f in msgspec.structs.fields(shape)
    ]
    return msgspec.defstruct(shape.__name__, fields, namespace={"__doc__": shape.__doc__})


def _default(value):
    return msgspec.field(default_factory=msgspec.Raw) if value == msgspec.Raw() else value


def generated():
    batch = [("worker", str), ("events", list[_plain(Event)]), ("v", int, 1)]
    shapes = {
        "job": Job,
        "reply": Reply,
        "events": msgspec.defstruct("Events", batch),
        "request": _plain(Request),
        "workflow": WorkflowData,
        "schedule": Schedule,
        "response": _plain(Response),
        "job-status": JobStatus,
    }
    schemas = {name: DIALECT | msgspec.json.schema(shape) for name, shape in shapes.items()}
    parts = {
        f"{op}.{side}": getattr(spec, side)
        for op, spec in OPERATIONS.items()
        if not spec.is_for_workers
        for side in ("params", "result")
    }
    references, components = msgspec.json.schema_components(parts.values())
    schemas["operations"] = DIALECT | {
        "$defs": dict(zip(parts, references, strict=True)) | components
    }
    return schemas


def published(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def conforms(name, document):
    jsonschema.validate(document, published(name))
    return document


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, schema in generated().items():
        (FOLDER / f"{name}.json").write_text(json.dumps(schema, indent=2) + "\n")
