"""Calls a class or a factory with the arguments from -a, filling in config objects."""

import argparse
import copy
import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from typing import Any

from tdebug.loading.building.discovery import is_model_class
from tdebug.loading.errors import MissingArguments, did_you_mean, some
from tdebug.loading.signatures import name_of, parameters_of, required_of, takes_any_keyword
from tdebug.loading.source import expressions
from tdebug.loading.weights.checkpoint import Hyperparameters
from tdebug.protocol.options import Refusal

_CONFIG_PARAMETER = re.compile(r"(.*_)?(config|configs|cfg|conf|args|params|hparams|hp|opts?|options|settings)")
_CONFIG_CLASS = re.compile(r".*(Config|Configuration|Cfg|Args|Arguments|Params|Options|Settings)")


class ConfigFields(argparse.Namespace):
    """A config that has no class of its own. Models read one by attribute or by key."""

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "ConfigFields":
        """A name such as `data.size` makes a section."""
        config = cls()
        for path, value in fields.items():
            *sections, name = path.split(".")
            owner = config
            for section in sections:
                owner = vars(owner).setdefault(section, cls())
            setattr(owner, name, value)
        return config

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)

    def keys(self) -> Iterable[str]:
        return vars(self).keys()


class Constructor:
    def __init__(self, arguments: dict[str, str], namespace: dict[str, Any], saved: Hyperparameters) -> None:
        self._arguments = arguments
        self._namespace = namespace
        self._saved = saved
        self.configs: list[str] = []  # the config classes that were chosen, for the notes
        self.unset: list[str] = []  # their fields that are None, as -a would name them
        self.from_checkpoint: dict[str, Any] = {}  # the hyperparameters that the last call used
        self.builder: Callable[..., Any] | None = None  # of the last call

    def __call__(self, builder: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call as the file does, but with -a and a checkpoint's hyperparameters in place of its own arguments."""
        self.builder = builder
        self.from_checkpoint = self._hyperparameters(builder, [*list(parameters_of(builder))[: len(args)], *kwargs])
        args, kwargs = self._bind(builder, args, kwargs | self.from_checkpoint, self._arguments, "")
        return builder(*args, **kwargs)

    def with_arguments(self, arguments: dict[str, str]) -> "Constructor":
        return Constructor(arguments, self._namespace, self._saved)

    def check_arguments(self, builder: Callable[..., Any]) -> None:
        """Raise MissingArguments if a call would. The model is not built."""
        self.with_arguments(self._arguments)._bind(builder, (), self._hyperparameters(builder, []), self._arguments, "")

    def replaced(self, builder: Any) -> set[str]:
        """The arguments that a call takes from -a or the checkpoint, whatever the file passes."""
        return {*self._arguments, *(self._hyperparameters(builder, []) if _is_lightning(builder) else ())}

    def _hyperparameters(self, builder: Any, passed: list[str]) -> dict[str, Any]:
        """A LightningModule gets them as from `load_from_checkpoint`. Another model gets only those that it lacks."""
        values, parameters = self._saved.values, parameters_of(builder)
        if self._saved.argument in parameters:
            values = {self._saved.argument: ConfigFields(**values)}
        if not _is_lightning(builder):
            values = {name: values[name] for name in required_of(builder) if name in values and name not in passed}
        elif not takes_any_keyword(builder):
            values = {name: value for name, value in values.items() if name in parameters}
        # A copy, since the model may be built more than once and may change what it is given.
        return {name: copy.deepcopy(value) for name, value in values.items() if name not in self._arguments}

    def _bind(
        self, builder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], typed: dict[str, str], prefix: str
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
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
                    missing |= error.parameters
        if missing:
            raise MissingArguments(builder, missing)
        if unplaced := fields.keys() - parameters.keys():
            raise Refusal(self._unknown(builder, prefix, unplaced.pop()))
        return (*positional.values(), *args[len(positional) :]), kwargs

    def _value(self, text: str, parameter: Parameter | None) -> Any:
        wants_text = parameter is not None and (parameter.annotation in (str, "str") or type(parameter.default) is str)
        return expressions.evaluate(text, self._namespace, wants_text=wants_text)

    def _config(self, builder: Any, parameter: Parameter, fields: dict[str, str], path: str) -> Any:
        """A new config object for a parameter that has no value."""
        maker = _config_maker(builder, parameter)
        if maker is None and not fields:
            raise MissingArguments(builder, {path: parameter})
        if maker is None:
            return ConfigFields.of({name: self._value(text, None) for name, text in fields.items()})
        self.configs.append(maker.__qualname__)
        # Through the constructor where possible, so that fields derived in __post_init__ follow.
        accepted = {name: text for name, text in fields.items() if name.partition(".")[0] in parameters_of(maker)}
        config = maker(**self._bind(maker, (), {}, accepted, f"{path}.")[1])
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
        return f"-a {prefix}{name}: {name_of(builder)} has no argument {name}.{hint} {takes}"


def _is_lightning(builder: object) -> bool:
    return is_model_class(builder) and hasattr(builder, "load_from_checkpoint")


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
        [name for name in classes if name.startswith(name_of(builder))],
        [name for name in classes if not re.search("Train|Data|Optim|Generation|Pre[tT]rained", name)],
    ):
        if len(chosen) == 1:
            return classes[chosen[0]]
    return None
