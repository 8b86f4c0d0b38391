"""Makes the forms that ask for what a constructor lacks."""

import ast
import re
import time
from collections.abc import Callable
from inspect import Parameter
from typing import Any, Literal

import torch

from tdebug.loading import questions
from tdebug.loading.building.constructor import Constructor, is_config_name
from tdebug.loading.building.neighbours import NearbyFiles, SuggestedValue, compared_words, constants
from tdebug.loading.building.suggestions import Values, candidate_values, search_values
from tdebug.loading.errors import MissingArguments, describe, some
from tdebug.loading.signatures import annotation_text, name_of, parameters_of
from tdebug.loading.source import expressions, syntax
from tdebug.loading.source.model_file import ModelFile
from tdebug.protocol.options import FormField, LoadOptions, Refusal

_SECONDS = 5  # for trying values, over all the choices of a picker
_DOWNLOADS = re.compile(r"from_pretrained|pretrained=True|weights=|hub\.|download|create_model")


class FormMaker:
    def __init__(self, constructor: Constructor, model_file: ModelFile | None, options: LoadOptions) -> None:
        self._constructor = constructor
        self._model_file = model_file
        self._options = options
        self._nearby = NearbyFiles(model_file.source) if model_file else None
        self._seconds_left: float = _SECONDS

    def for_arguments(self, missing: MissingArguments, detail: str = "") -> Refusal:
        name = name_of(missing.builder)
        fields, error = self.argument_fields(missing)
        if isinstance(error, ImportError):  # no answer would help
            return Refusal(f"Building {name} failed: {describe(error)}")
        prompt = f"{name} needs arguments: {some((field.name for field in fields), 20)}."
        return questions.form(prompt, fields, self._options, detail)

    def argument_fields(self, missing: MissingArguments) -> tuple[list[FormField], BaseException | None]:
        """A field for each missing argument, and what the constructor raised if no values worked."""
        builder = missing.builder
        in_calls = self._nearby.arguments(name_of(builder), list(parameters_of(builder))) if self._nearby else {}
        annotations: dict[str, str] = {}
        seen: dict[str, list[SuggestedValue]] = {}
        for path, parameter in missing.parameters.items():
            if config_fields := self._config_fields(builder, path, parameter):
                seen |= {f"{path}.{field}": self._settings(field) or self._assigned(field) for field in config_fields}
            else:
                seen[path] = in_calls.get(path, []) + self._settings(path)
                annotations[path] = annotation_text(parameter)
        seen = {path: values + self._compared(builder, path) for path, values in seen.items()}
        return self._fields(builder, seen, annotations)

    def for_unset_fields(self, builder: Callable[..., Any], paths: list[str], detail: str) -> Refusal:
        """The default config did not build. Its fields that are None are the likely cause."""
        fields, _ = self._fields(builder, {path: self._settings(path) for path in paths}, {})
        prompt = f"{name_of(builder)} may need a value for some of: {some(dict.fromkeys(paths), 20)}."
        return questions.form(prompt, fields, self._options, detail)

    def global_fields(self, names: list[str]) -> list[FormField]:
        values = {name: candidate_values(name, "", self._assigned(name)) for name in names}
        return [_field("--define", name, "", next(iter(values[name]), None)) for name in names]

    def for_globals(self, names: list[str], detail: str) -> Refusal:
        fields = self.global_fields(names)
        if len(names) == 1:
            prompt = f"The model needs the global {names[0]}, which has no value."
        else:
            prompt = f"The model needs the globals {some(names, 20)}, which have no value."
        return questions.form(prompt, fields, self._options, detail)

    def _fields(
        self, builder: Callable[..., Any], seen: dict[str, list[SuggestedValue]], annotations: dict[str, str]
    ) -> tuple[list[FormField], BaseException | None]:
        candidates = {path: candidate_values(path, annotations.get(path, ""), seen[path]) for path in seen}
        # The author's `cuda` may not be here, and a constructor that only stores it would not show that.
        device = SuggestedValue(self._options.device or "cpu")
        candidates |= {path: [device] for path in seen if path.rpartition(".")[2] == "device"}
        chosen = {path: values[0] for path, values in candidates.items() if values}
        error = None
        if len(chosen) == len(candidates) and self._seconds_left > 0 and not self._may_download(builder):
            deadline = time.monotonic() + self._seconds_left
            attempt = search_values(candidates, lambda values: self._build(builder, values), deadline)
            self._seconds_left = deadline - time.monotonic()
            chosen, error = attempt.values, attempt.error
            if attempt.rules_out_values:
                return [_unfilled(path, annotations.get(path, ""), chosen[path]) for path in seen], error
        return [_field("-a", path, annotations.get(path, ""), chosen.get(path)) for path in seen], error

    def _build(self, builder: Callable[..., Any], values: Values) -> object:
        typed = expressions.pairs("-a", self._options.arguments)
        return self._constructor.with_arguments(typed | {path: value.text for path, value in values.items()})(builder)

    def _may_download(self, builder: Callable[..., Any]) -> bool:
        definitions = self._definitions_behind(builder)
        parts = [part for node in definitions for part in (node.body if isinstance(node, ast.ClassDef) else [node])]
        # A class often has a `from_pretrained` of its own, which its constructor does not call.
        return any(
            _DOWNLOADS.search(ast.unparse(part)) for part in parts if getattr(part, "name", "") != "from_pretrained"
        )

    def _definitions_behind(self, builder: Callable[..., Any]) -> list[ast.stmt]:
        """The file's classes and functions that the builder may use."""
        if self._model_file is None:
            return []
        definitions = self._model_file.slicer.definitions
        used = syntax.reach([ast.Name(name_of(builder), ast.Load())], definitions)
        return [node for name, node in definitions.items() if name in used]

    def _config_fields(self, builder: Callable[..., Any], name: str, parameter: Parameter) -> list[str]:
        """What the model reads from this parameter, if it is a config object that has no class of its own."""
        nodes = [inner for node in self._definitions_behind(builder) for inner in ast.walk(node)]
        methods = {node.func for node in nodes if isinstance(node, ast.Call)}
        if any(syntax.last_name(method) == name for method in methods):
            return []  # it is called, so it is a module or a function
        uses = sorted((node for node in nodes if node not in methods and _field_read(node, name)), key=_position)
        is_read: dict[str, bool] = {}  # a field that the model sets before it reads it need not be given
        for node in uses:
            is_read.setdefault(_field_read(node, name) or "", isinstance(getattr(node, "ctx", None), ast.Load))
        paths = [path for path in is_read if is_read[path]]
        fields = [path for path in paths if not any(other.startswith(f"{path}.") for other in paths)]
        owners = {node.value for node in nodes if isinstance(node, ast.Attribute) and node not in methods}
        is_only_read = all(node in owners for node in nodes if isinstance(node, ast.Name) and node.id == name)
        if is_config_name(name) or is_only_read:  # such as `action_space`, of which only `.n` is read
            return fields
        fields = [field for field in fields if not hasattr(torch.Tensor, field)]
        return fields if len(fields) > 2 and parameter.annotation is Parameter.empty else []

    def _assigned(self, name: str) -> list[SuggestedValue]:
        """The constants that the model's own file gives to a name."""
        if self._model_file is None:
            return []
        texts = constants(ast.Name(name, ast.Load()), self._model_file.source.tree)
        return [SuggestedValue(text, self._model_file.name) for text in texts]

    def _compared(self, builder: Callable[..., Any], path: str) -> list[SuggestedValue]:
        if self._model_file is None:
            return []
        words = compared_words(path.rpartition(".")[2], self._definitions_behind(builder))
        return [SuggestedValue(word, f"{self._model_file.name}:{line}") for word, line in words]

    def _settings(self, path: str) -> list[SuggestedValue]:
        return self._nearby.settings(path.rpartition(".")[2]) if self._nearby else []


def _position(node: Any) -> tuple[int, int]:
    """On one line, what is read comes before what is set."""
    return node.lineno, isinstance(node.ctx, ast.Store)


def _field_read(node: ast.AST, config: str) -> str | None:
    """`width` of `config.width`, `self.config.width` or `config["width"]`, and `data.size` of `config.data.size`."""
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return None
    key = node.attr if isinstance(node, ast.Attribute) else getattr(node.slice, "value", None)
    if not isinstance(key, str) or not key.isidentifier():
        return None
    if syntax.last_name(node.value) == config:
        return key
    section = _field_read(node.value, config)
    return section and f"{section}.{key}"


def _field(flag: Literal["-a", "--define"], name: str, annotation: str, value: SuggestedValue | None) -> FormField:
    if value is None:
        return FormField(flag, name, hint=annotation)
    origin = f"{value.text} in {value.place}" if value.place else f"{value.text} is a guess"
    return FormField(flag, name, value.text, ", ".join(filter(None, [annotation, origin])))


def _unfilled(name: str, annotation: str, value: SuggestedValue) -> FormField:
    """The values did not work together, so one that a file has is only mentioned."""
    return FormField("-a", name, hint=_field("-a", name, annotation, value if value.place else None).hint)
