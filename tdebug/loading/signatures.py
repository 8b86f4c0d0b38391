"""The parameters of a constructor or of a model's forward."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, get_args

from torch import nn

from tdebug.tensors import internals

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def name_of(value: object) -> str:
    """Of a function, a class, or an instance's class."""
    return getattr(value, "__name__", type(value).__name__)


def parameters_of(function: Callable[..., Any]) -> dict[str, Parameter]:
    """The parameters that have names."""
    return {name: p for name, p in _signature(function).parameters.items() if p.kind not in VARIADIC}


def required_of(function: Callable[..., Any]) -> list[str]:
    return [name for name, parameter in parameters_of(function).items() if parameter.default is Parameter.empty]


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    if inspect.isclass(function) and function.__init__ is nn.Module.__init__:
        return False  # nn.Module's own __init__ is written with **kwargs, and refuses them
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in _signature(function).parameters.values())


def annotation_text(parameter: Parameter) -> str:
    annotation = parameter.annotation
    if annotation is Parameter.empty:
        return ""
    return (
        annotation.__name__
        if inspect.isclass(annotation) and not get_args(annotation)
        else str(annotation).replace("typing.", "")
    )


def forward_of(model: Callable[..., Any]) -> Callable[..., Any]:
    """The function that takes the inputs, from inside DataParallel and torch.compile."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return forward_of(model.module)
    if isinstance(model, nn.Module):
        return forward_of(original) if (original := internals.compiled_from(model)) is not None else model.forward
    return model


def forward_signature(model: Callable[..., Any]) -> inspect.Signature:
    function = forward_of(model)
    schema = getattr(function, "schema", None)  # TorchScript
    if not schema:
        return _signature(function)
    return inspect.Signature([_script_parameter(argument) for argument in schema.arguments if argument.name != "self"])


def _script_parameter(argument: Any) -> Parameter:
    default = argument.default_value if argument.has_default_value() else Parameter.empty
    name = argument.name.replace(".", "_")
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=str(argument.type))


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # written in C
        return inspect.signature(lambda *args, **kwargs: None)
