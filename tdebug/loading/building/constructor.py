"""Calls a class or a factory with the arguments from -a, filling in config objects."""

import copy
import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

from torch import nn

from tdebug.loading import expressions
from tdebug.loading.building.discovery import is_model_class
from tdebug.loading.errors import MissingArguments, did_you_mean, some
from tdebug.protocol.options import Refusal

_CONFIG_PARAMETER = re.compile(r"(.*_)?(config|configs|cfg|conf|args|params|hparams|hp|opts?|options|settings)")
_CONFIG_CLASS = re.compile(r".*(Config|Configuration|Cfg|Args|Arguments|Params|Options|Settings)")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_of(function: Callable[..., Any]) -> dict[str, Parameter]:
    """The parameters that have names."""
    return {name: p for name, p in _signature(function).parameters.items() if p.kind not in _VARIADIC}


def required_of(function: Callable[..., Any]) -> list[str]:
    return [name for name, parameter in parameters_of(function).items() if parameter.default is Parameter.empty]


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    if inspect.isclass(function) and function.__init__ is nn.Module.__init__:
        return False  # nn.Module's own __init__ is written with **kwargs, and refuses them
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in _signature(function).parameters.values())


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # written in C
        return inspect.signature(lambda *args, **kwargs: None)


class Constructor:
    def __init__(self, arguments: dict[str, str], namespace: dict[str, Any]) -> None:
        self._arguments = arguments
        self._namespace = namespace
        self.configs: list[str] = []  # the config classes that were chosen, for the notes
        self.unset: list[str] = []  # their fields that are None, as -a would name them

    def __call__(self, builder: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call as the file does, but with -a in place of its own arguments."""
        return self._call(builder, args, kwargs, self._arguments, "")

    def _call(
        self, builder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], typed: dict[str, str], prefix: str
    ) -> Any:
        parameters = parameters_of(builder)
        fields: dict[str, dict[str, str]] = {}
        for path, text in typed.items():
            name, _, rest = path.partition(".")
            if name not in parameters and not takes_any_keyword(builder):
                raise Refusal(self._unknown(builder, prefix, name))
            if rest:
                fields.setdefault(name, {})[rest] = text
            else:
                kwargs[name] = self._value(text, parameters.get(name))
        positional = dict(zip(parameters, args))
        missing: dict[str, Parameter] = {}
        for name, parameter in parameters.items():
            holder = positional if name in positional else kwargs
            present = holder.get(name, None if parameter.default is Parameter.empty else parameter.default)
            if name in fields and present is not None:
                holder[name] = self._changed(present, fields[name], f"{prefix}{name}.")
            elif name in fields or (name not in holder and parameter.default is Parameter.empty):
                try:
                    holder[name] = self._config(builder, parameter, fields.get(name, {}), f"{prefix}{name}")
                except MissingArguments as error:
                    missing |= error.missing
        if missing:
            raise MissingArguments(builder, missing)
        if unplaced := fields.keys() - parameters.keys():
            raise Refusal(self._unknown(builder, prefix, unplaced.pop()))
        return builder(*positional.values(), *args[len(positional) :], **kwargs)

    def _value(self, text: str, parameter: Parameter | None) -> Any:
        wants_text = parameter is not None and (parameter.annotation in (str, "str") or type(parameter.default) is str)
        return expressions.evaluate(text, self._namespace, wants_text=wants_text)

    def _config(self, builder: Any, parameter: Parameter, fields: dict[str, str], path: str) -> Any:
        """A new config object for a parameter that has no value."""
        maker = _config_maker(builder, parameter)
        if maker is None and not fields:
            raise MissingArguments(builder, {path: parameter})
        if maker is None:
            return SimpleNamespace(**{name: self._value(text, None) for name, text in fields.items()})
        self.configs.append(maker.__qualname__)
        # Through the constructor where possible, so that fields derived in __post_init__ follow.
        accepted = {name: text for name, text in fields.items() if name.partition(".")[0] in parameters_of(maker)}
        config = self._call(maker, (), {}, accepted, f"{path}.")
        config = self._changed(config, {name: fields[name] for name in fields.keys() - accepted}, f"{path}.")
        self.unset += [f"{path}.{name}" for name, value in getattr(config, "__dict__", {}).items() if value is None]
        return config

    def _changed(self, config: Any, fields: dict[str, str], prefix: str) -> Any:
        if not fields:
            return config
        known = list(config) if isinstance(config, Mapping) else [n for n in dir(config) if not n.startswith("_")]
        for path in fields:
            if (name := path.partition(".")[0]) not in known:
                raise Refusal(f"-a {prefix}{path}: {prefix[:-1]} has no field {name}.{did_you_mean(name, known)}")
        changes = {path: self._value(text, None) for path, text in fields.items()}
        if dataclasses.is_dataclass(config) and not isinstance(config, type):
            direct = {name: changes.pop(name) for name in list(changes) if name in parameters_of(type(config))}
            config = dataclasses.replace(config, **direct)
        elif hasattr(config, "_replace"):
            return config._replace(**changes)
        config = copy.deepcopy(config)
        for path, value in changes.items():
            expressions.set_field(config, path, value)
        return config

    def _unknown(self, builder: Any, prefix: str, name: str) -> str:
        parameters = parameters_of(builder)
        known = list(parameters)
        for parameter in parameters.values():
            if maker := _config_maker(builder, parameter):
                known += [f"{parameter.name}.{field}" for field in parameters_of(maker)]
        hint = did_you_mean(name, known) or did_you_mean(f"{next(iter(parameters), '')}.{name}", known)
        takes = f"It takes {some(known, 20)}." if known else "It takes none."
        return f"-a {prefix}{name}: {getattr(builder, '__name__', builder)} has no argument {name}.{hint} {takes}"


def is_config_name(name: str) -> bool:
    return bool(_CONFIG_PARAMETER.fullmatch(name))


def _config_maker(builder: Any, parameter: Parameter) -> Any:
    """The class or function that makes this parameter's value, if it is a config object."""
    names = getattr(sys.modules.get(getattr(builder, "__module__", "")), "__dict__", {})
    annotated = names.get(parameter.annotation) if isinstance(parameter.annotation, str) else parameter.annotation
    is_class = inspect.isclass(annotated) and not is_model_class(annotated)
    if is_class and (
        dataclasses.is_dataclass(annotated) or _CONFIG_CLASS.fullmatch(getattr(annotated, "__name__", ""))
    ):
        return annotated
    if not is_config_name(parameter.name):
        return None
    for attribute in ("config_class", "get_default_config", "default_config"):
        if callable(maker := getattr(builder, attribute, None)):
            return maker
    classes = {name: value for name, value in names.items() if inspect.isclass(value) and _CONFIG_CLASS.fullmatch(name)}
    # Of several, the one named after the model, or else the one that is not about training or data.
    for chosen in (
        [name for name in classes if name.startswith(getattr(builder, "__name__", "?"))],
        [name for name in classes if not re.search("Train|Data|Optim|Generation|Pre[tT]rained", name)],
    ):
        if len(chosen) == 1:
            return classes[chosen[0]]
    return None
