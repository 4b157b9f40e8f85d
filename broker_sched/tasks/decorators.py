"""The parameters of a decorator's wrapper, which may add, take or replace its function's arguments.

`functools.wraps` gives a wrapper the signature and the hints of its function, whatever it does. So
the wrapper's source is read, for how it passes `*args` on. With no source it is taken to pass
everything on as it is.
"""

import ast
import inspect
import keyword
from inspect import Parameter, Signature
from typing import Any, NamedTuple

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class _Passed(NamedTuple):
    """What a wrapper's call of its function has beside `*args`."""

    leading: list[ast.expr]
    keywords: dict[str | None, ast.expr]


def signature_of_wrapper(wrapper: Any, own: Signature, inner: Signature) -> Signature:
    """`own` has the wrapper's parameters as they are written, and `inner` those of its function."""
    if not any(parameter.kind in _VARIADIC for parameter in own.parameters.values()):
        if not own.parameters.keys() <= inner.parameters.keys():
            return inner  # It only has other names for them.
        parameters = [
            parameter.replace(annotation=inner.parameters[name].annotation)
            for name, parameter in own.parameters.items()
        ]
        return inner.replace(parameters=parameters)

    calls = _calls_in(wrapper)
    parameters = list(inner.parameters.values())
    if (passed := _passed_beside_star(wrapper, own, calls)) is not None:
        parameters = _with_leading_of(own, passed, parameters)
    taken = {parameter.name for parameter in parameters}
    parameters += [option for option in _options(own, calls) if option.name not in taken]
    try:
        return inner.replace(parameters=sorted(parameters, key=lambda each: each.kind))
    except ValueError:  # The two do not make one valid signature.
        return inner


def _calls_in(wrapper: Any) -> list[ast.Call]:
    try:
        source = inspect.getsource(wrapper.__code__)
        # A block, since dedenting fails on a long string whose lines begin further left.
        tree = ast.parse(f"if True:\n{source}" if source[:1].isspace() else source)
    except (OSError, SyntaxError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def _passed_beside_star(wrapper: Any, own: Signature, calls: list[ast.Call]) -> _Passed | None:
    try:
        variables = inspect.getclosurevars(wrapper).nonlocals
    except ValueError:
        return None
    names = {name for name, value in variables.items() if value is wrapper.__wrapped__}
    star = [name for name, each in own.parameters.items() if each.kind is Parameter.VAR_POSITIONAL]
    found = [
        _Passed(call.args[:place], {each.arg: each.value for each in call.keywords})
        for call in calls
        if getattr(call.func, "id", None) in names
        for place, argument in enumerate(call.args)
        if isinstance(argument, ast.Starred) and getattr(argument.value, "id", None) in star
    ]
    return min(found, key=lambda passed: len(passed.leading), default=None)


def _with_leading_of(own: Signature, passed: _Passed, inner: list[Parameter]) -> list[Parameter]:
    """Puts the wrapper's positional parameters in place of those that it fills itself."""
    filled = [p for p in inner[: len(passed.leading)] if p.kind < Parameter.VAR_POSITIONAL]
    rest = inner[len(filled) :]
    given = list(zip(passed.leading, filled, strict=False))
    passed_to = {node.id: each for node, each in given if isinstance(node, ast.Name)}
    given += [(passed.keywords[each.name], each) for each in rest if each.name in passed.keywords]
    # One of the same name keeps its hint, and so does one that is only adjusted on its way.
    hints = {_origin(node): each.annotation for node, each in reversed(given)}
    hints |= {each.name: each.annotation for each in inner}
    leading = [
        passed_to.get(name) or parameter.replace(annotation=hints.get(name, Parameter.empty))
        for name, parameter in own.parameters.items()
        if parameter.kind < Parameter.VAR_POSITIONAL
    ]
    names = {parameter.name for parameter in leading}
    return leading + [each for each in rest if each.name not in names]


def _origin(node: ast.expr) -> str | None:
    """The variable in `day or today`, `day + week` or `day.replace()`, but none in `load(id)`."""
    match node:
        case ast.BoolOp(values=[part, *_]) | ast.BinOp(left=part) | ast.Call(ast.Attribute(part)):
            return _origin(part)
    return node.id if isinstance(node, ast.Name) else None


def _options(own: Signature, calls: list[ast.Call]) -> list[Parameter]:
    """The keywords that a wrapper takes for itself, as parameters or by `kwargs.pop("name")`."""
    options = {p.name: p for p in own.parameters.values() if p.kind is Parameter.KEYWORD_ONLY}
    for call in calls:
        match call:
            case ast.Call(ast.Attribute(ast.Name(owner), "pop"), [ast.Constant(str(name)), *_]):
                is_kwargs = (
                    getattr(own.parameters.get(owner), "kind", None) is Parameter.VAR_KEYWORD
                )
                if is_kwargs and name.isidentifier() and not keyword.iskeyword(name):
                    options.setdefault(name, Parameter(name, Parameter.KEYWORD_ONLY, default=None))
    return list(options.values())
