"""Workflows and schedules from JSON or YAML files."""

from typing import IO, Any

from pydantic import TypeAdapter
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob
from broker_sched.model.workflow import LARGEST_WORKFLOW

_LARGEST_YAML = 2 * 1024 * 1024


def as_json(file: IO[bytes]) -> bytes:
    """Returns a file's content as JSON.

    A file whose name does not end in .json is read as YAML, which accepts JSON too.
    """
    data = file.read(LARGEST_WORKFLOW + 1)
    name = str(getattr(file, "name", "-"))
    if name.lower().endswith(".json"):
        return codec.without_bom(data)
    if len(data) > _LARGEST_YAML:
        raise InvalidJob(f"{name} is over the limit of {_LARGEST_YAML:,} bytes for YAML: use .json")
    try:
        document = YAML(typ="safe", pure=True).load(data)
        if document is None:
            raise ValueError("it is empty")
        _check_expansion(document)
        return TypeAdapter(Any).dump_json(document)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem)
        if isinstance(error, DuplicateKeyError):  # Its text goes on to quote the values.
            problem = problem.partition(" with value")[0].replace("key", "step or field", 1)
        raise InvalidJob(f"{name}{line}: {problem}") from None
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InvalidJob(f"{name} cannot be read as YAML: {str(error).splitlines()[0]}") from None


def _check_expansion(document: Any) -> None:
    """Raises if a document would be too large as JSON, where nested aliases are written out."""
    pending = [document]
    size = 0
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            pending += [*node, *node.values()]
        elif isinstance(node, list | tuple):
            pending += node
        size += 8 + (len(node) if isinstance(node, str | bytes | list | dict) else 0)
        if size > LARGEST_WORKFLOW:
            raise ValueError("its aliases expand past the size limit")
