"""Requests that carry an expression."""

import builtins
import inspect

from torch import nn

from tdebug.agent.evaluate.names import LATER_NAMES, NAMES
from tdebug.agent.handlers.context import Context, handles
from tdebug.agent.views.lookup import known_modules
from tdebug.agent.views.tensors import tensor_info
from tdebug.agent.views.variables import frame_detail
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import TensorInfo
from tdebug.protocol.views import Evaluation
from tdebug.tensors import internals

COMPLETION_LIMIT = 200


@handles
def evaluate(request: requests.Evaluate, context: Context) -> Evaluation:
    return context.scope.shown(request.source, context.place(request.at))


@handles
def has_variable(request: requests.HasVariable, context: Context) -> bool:
    return request.name in context.scope.variables or request.name in context.place(request.at).variables(context.run)


@handles
def resolve(request: requests.Resolve, context: Context) -> TensorInfo:
    place, name = context.place(request.at), request.expression
    if not name and place.at_line:
        name = frame_detail(context.run, context.moment(request.at), opened=False).newest
    if not name:
        name = "out" if place.call and context.run.has_returned(place.call) and place.call.outputs() else "x"
    info = tensor_info(context.run, context.scope.tensor_value(name, place), name, "expr", place.call)
    info.notes += [note for note in context.scope.notes if not any(own in note for own in info.notes)]
    return info


@handles
def gradient_of(request: requests.GradientOf, context: Context) -> Evaluation:
    return context.scope.gradient(request.expression, context.place(request.at))


@handles
def display(request: requests.Display, context: Context) -> list[Evaluation]:
    displayed = context.scope.displayed
    if request.add:
        displayed.append(request.add)
    elif request.remove == "":
        displayed.clear()
    elif request.remove in displayed:
        displayed.remove(request.remove)
    elif request.remove is not None:
        if not (request.remove.isdecimal() and 0 < int(request.remove) <= len(displayed)):
            raise Refusal(f"there is no display {request.remove}")
        del displayed[int(request.remove) - 1]
    return context.scope.displays(context.place(None))


@handles
def complete(request: requests.Complete, context: Context) -> list[str]:
    scope, prefix, place = context.scope, request.prefix, context.place(request.at)
    if request.modules:
        modules = [module for module in known_modules(context.run) if module.callable]
        names = {name for module in modules for name in (module.path, module.classes[0])}
    elif "." in prefix:
        owner, _, _ = prefix.rpartition(".")
        first, *rest = owner.split(".")
        thing = scope.evaluate(first, place) if first.isidentifier() else None
        for name in rest:  # Statically, as reading a property may run the user's code.
            parts = internals.children(thing) | internals.own_parameters(thing) if isinstance(thing, nn.Module) else {}
            thing = parts.get(name, inspect.getattr_static(thing, name, None))
        fields = [key for key in dict.keys(thing) if isinstance(key, str)] if isinstance(thing, dict) else []
        names = {f"{owner}.{name}" for name in [*dir(thing), *fields] if name[:1] != "_" or "._" in prefix}
    else:
        names = {*NAMES, *LATER_NAMES, *scope.variables, *place.variables(context.run), *dir(builtins)}
    return sorted(name for name in names if name and name.startswith(prefix))[:COMPLETION_LIMIT]
