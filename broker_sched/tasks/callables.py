"""Looks through decorators, partials, methods and callable objects at the function behind them."""

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

from broker_sched.tasks.decorators import signature_of_wrapper

Function = Callable[..., Any]

_MOST_LAYERS = 100

# From 3.14 on a hint is evaluated when it is read, and may name what is not defined yet.
_LAZY_HINTS: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    import annotationlib

    _LAZY_HINTS["annotation_format"] = annotationlib.Format.FORWARDREF


def _layers(function: Any) -> Iterator[Any]:
    """The callable, the one that it calls in turn, and so on."""
    for _ in range(_MOST_LAYERS):
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function) or isinstance(function, staticmethod):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif inspect.isfunction(type(function).__call__) and not inspect.isclass(function):
            function = type(function).__call__
        else:
            return


def innermost(function: Function) -> Any:
    return list(_layers(function))[-1]


def is_decorated(function: Function) -> bool:
    return any(
        hasattr(layer, "__wrapped__") and not isinstance(layer, staticmethod)
        for layer in _layers(function)
    )


def is_async(function: Function) -> bool:
    """Whether the first code that a call runs is that of an `async def`.

    A plain wrapper around one does not count: it may well run a loop of its own.
    """
    for layer in _layers(function):
        if inspect.iscoroutinefunction(layer) or inspect.isasyncgenfunction(layer):
            return True
        if hasattr(layer, "__wrapped__") and not isinstance(layer, staticmethod):
            return False
    return False


def named_part(function: Function) -> Any:
    """What gives a callable its name: a partial's function, or an object's class."""
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return function if hasattr(function, "__name__") else type(function)


def signature_of(function: Function) -> inspect.Signature:
    """The parameters that a caller can give, with hints that are not resolved yet."""
    *outer, last = _layers(function)
    try:
        signature = inspect.signature(last, **_LAZY_HINTS)
    except ValueError:  # Some functions in C have none.
        signature = inspect.signature(lambda *args, **kwargs: None)
    if inspect.isclass(last):
        signature = signature.replace(return_annotation=signature.empty)
    for layer in reversed(outer):
        signature = _signature_of_layer(layer, signature)
    return signature


def _signature_of_layer(layer: Any, inner: inspect.Signature) -> inspect.Signature:
    """The signature of a callable, given that of the one which it calls."""

    def stand_in() -> None: ...

    vars(stand_in)["__signature__"] = inner
    if isinstance(layer, functools.partial):
        return inspect.signature(functools.partial(stand_in, *layer.args, **layer.keywords))
    if not inspect.ismethod(layer):
        if isinstance(declared := getattr(layer, "__signature__", None), inspect.Signature):
            return declared
        if inspect.isfunction(layer):
            own = inspect.signature(layer, follow_wrapped=False, **_LAZY_HINTS)
            return signature_of_wrapper(layer, own, inner)
        if hasattr(layer, "__wrapped__"):
            return inner
    return inspect.signature(types.MethodType(stand_in, layer))  # A method, or a callable object.


def resolve_hint(hint: Any, function: Function) -> Any:
    """Evaluates one hint of a function. Raises `NameError` if it names something unknown."""
    if hint is inspect.Signature.empty:
        return Any
    inner = innermost(function)
    module = sys.modules.get(getattr(inner, "__module__", ""))
    names = getattr(inner, "__globals__", None) or (vars(module) if module else {})
    type_variables = {each.__name__: each for each in getattr(inner, "__type_params__", ())}
    holder = types.SimpleNamespace(__annotations__={"hint": hint})
    return typing.get_type_hints(holder, names, type_variables, include_extras=True)["hint"]
