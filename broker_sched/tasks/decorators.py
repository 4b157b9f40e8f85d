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

    nodes = _nodes_of(wrapper)
    parameters = list(inner.parameters.values())
    hints = {parameter.name: parameter.annotation for parameter in parameters}
    if (passed := _passed_beside_star(wrapper, own, nodes)) is not None:
        hints = _hints_by_origin(passed, parameters, nodes) | hints
        parameters = _with_leading_of(own, passed, parameters, hints)
    taken = {parameter.name for parameter in parameters}
    parameters += [
        option.replace(annotation=hints.get(option.name, option.annotation))
        for option in _options(own, nodes)
        if option.name not in taken
    ]
    try:
        return inner.replace(parameters=sorted(parameters, key=lambda each: each.kind))
    except ValueError:  # The two do not make one valid signature.
        return inner


def _nodes_of(wrapper: Any) -> list[ast.AST]:
    try:
        source = inspect.getsource(wrapper.__code__)
        # A block, since dedenting fails on a long string whose lines begin further left.
        return list(ast.walk(ast.parse(f"if True:\n{source}" if source[:1].isspace() else source)))
    except (OSError, SyntaxError):
        return []


def _passed_beside_star(wrapper: Any, own: Signature, nodes: list[ast.AST]) -> _Passed | None:
    """None if the wrapper's `*args` do not reach its function as they came."""
    try:
        variables = inspect.getclosurevars(wrapper).nonlocals
    except ValueError:
        return None
    names = {name for name, value in variables.items() if value is wrapper.__wrapped__}
    star = {name for name, each in own.parameters.items() if each.kind is Parameter.VAR_POSITIONAL}
    star -= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    found = [
        _Passed(call.args[:place], {each.arg: each.value for each in call.keywords})
        for call in nodes
        if isinstance(call, ast.Call) and getattr(call.func, "id", None) in names
        for place, argument in enumerate(call.args)
        if isinstance(argument, ast.Starred) and getattr(argument.value, "id", None) in star
    ]
    return min(found, key=lambda passed: len(passed.leading), default=None)


def _hints_by_origin(
    passed: _Passed, inner: list[Parameter], nodes: list[ast.AST]
) -> dict[str, Any]:
    """For each variable that is at most adjusted on its way, the hint of where it arrives."""
    by_name = {each.name: each.annotation for each in inner}
    by_kind = {each.kind: each.annotation for each in inner}
    in_order = [each.annotation for each in inner if each.kind < Parameter.VAR_POSITIONAL]
    in_order += [by_kind.get(Parameter.VAR_POSITIONAL, Parameter.empty)] * len(passed.leading)
    other_keyword = by_kind.get(Parameter.VAR_KEYWORD, Parameter.empty)
    given = list(zip(passed.leading, in_order, strict=False))
    given += [(node, by_name.get(k, other_keyword)) for k, node in passed.keywords.items() if k]
    hints = {name: hint for node, hint in reversed(given) if (name := _origin(node))}
    for node in reversed(nodes):
        match node:
            case ast.Assign([ast.Name(name)], value) if name in hints and (its := _origin(value)):
                hints.setdefault(its, hints[name])
    return hints


def _origin(node: ast.expr) -> str | None:
    """The variable in `day or today`, `day + week` or `day.replace()`, but none in `load(id)`."""
    match node:
        case ast.BoolOp(values=[part, *_]) | ast.BinOp(left=part) | ast.IfExp(body=part):
            return _origin(part)
        case ast.Call(ast.Attribute(part)):
            return _origin(part)
    return node.id if isinstance(node, ast.Name) else None


def _with_leading_of(
    own: Signature, passed: _Passed, inner: list[Parameter], hints: dict[str, Any]
) -> list[Parameter]:
    """Puts the wrapper's positional parameters in place of those that it fills itself."""
    filled = [each for each in inner[: len(passed.leading)] if each.kind < Parameter.VAR_POSITIONAL]
    passed_to = {getattr(n, "id", None): p for n, p in zip(passed.leading, filled, strict=False)}
    leading = [
        passed_to.get(name) or parameter.replace(annotation=hints.get(name, Parameter.empty))
        for name, parameter in own.parameters.items()
        if parameter.kind < Parameter.VAR_POSITIONAL
    ]
    names = {parameter.name for parameter in leading}
    return leading + [each for each in inner[len(filled) :] if each.name not in names]


def _options(own: Signature, nodes: list[ast.AST]) -> list[Parameter]:
    """The keywords that a wrapper takes for itself, as parameters or by `kwargs.pop("name")`."""
    options = {p.name: p for p in own.parameters.values() if p.kind is Parameter.KEYWORD_ONLY}
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), "pop"), [ast.Constant(str(name)), *_]):
                is_kwargs = (
                    getattr(own.parameters.get(owner), "kind", None) is Parameter.VAR_KEYWORD
                )
                if is_kwargs and name.isidentifier() and not keyword.iskeyword(name):
                    options.setdefault(name, Parameter(name, Parameter.KEYWORD_ONLY, default=None))
    return list(options.values())
