"""Refusals that a picker or a form could settle. Each message also stands alone, with a command to paste."""

import ast
from inspect import Parameter

from msgspec.structs import replace

from tdebug.loading.building import suggestions
from tdebug.loading.building.constructor import is_config_name, parameters_of
from tdebug.loading.errors import MissingArguments, some
from tdebug.loading.source import syntax
from tdebug.loading.source.importing import ParsedFile, package_root
from tdebug.protocol.options import FormField, LoadOptions, Question, Refusal, command_line


def choose(prompt: str, file: str, names: list[str], options: LoadOptions) -> Refusal:
    targets = [f"{file}:{name}" for name in names]
    lines = "".join(f"\n  {command_line(replace(options, target=target))}" for target in targets)
    return Refusal(f"{prompt} Choose one:{lines}", Question(prompt, targets=targets))


def fill_in(prompt: str, blanks: list[FormField], options: LoadOptions, detail: str = "") -> Refusal:
    def answers(flag: str, unknown: str) -> list[str]:
        return [f"{blank.name}={blank.suggestion or unknown}" for blank in blanks if blank.flag == flag]

    amended = replace(
        options,
        arguments=options.arguments + answers("-a", "VALUE"),
        defines=options.defines + answers("--define", "VALUE"),
        inputs=options.inputs + answers("-i", "SHAPE"),
    )
    hints = [f"  {blank.name}: {blank.hint}" for blank in blanks if blank.hint]
    lines = [prompt, *hints, detail, "Check the values, and run:", f"  {command_line(amended)}"]
    return Refusal("\n".join(filter(None, lines)), Question(prompt, blanks=blanks))


def for_arguments(
    error: MissingArguments, source: ParsedFile | None, options: LoadOptions, detail: str = ""
) -> Refusal:
    name = getattr(error.builder, "__name__", "The model")
    seen = suggestions.suggestions(package_root(source), name, list(parameters_of(error.builder))) if source else {}
    blanks = []
    for path, parameter in error.missing.items():
        if source and is_config_name(path) and (fields := _fields_read(source, path)):
            blanks += [
                FormField("-a", f"{path}.{field}", suggestions.constant(node, source.tree))
                for field, node in fields.items()
            ]
            continue
        value, place = seen.get(path, ("", ""))
        hint = ", ".join(filter(None, [annotation_text(parameter), place and f"{value} in {place}"]))
        blanks.append(FormField("-a", path, value, hint))
    return fill_in(f"{name} needs arguments: {some((blank.name for blank in blanks), 20)}.", blanks, options, detail)


def for_unset_fields(name: str, fields: list[str], options: LoadOptions, detail: str) -> Refusal:
    """The default config did not build. Its fields that are None are the likely cause."""
    blanks = [FormField("-a", field, "None") for field in dict.fromkeys(fields)]
    return fill_in(f"{name} may need a value for some of: {some(fields, 20)}.", blanks, options, detail)


def for_global(name: str, source: ParsedFile, options: LoadOptions, detail: str) -> Refusal:
    blank = FormField("--define", name, suggestions.constant(ast.Name(name, ast.Load()), source.tree))
    return fill_in(f"The model needs the global {name}, which has no value.", [blank], options, detail)


def annotation_text(parameter: Parameter) -> str:
    annotation = parameter.annotation
    return "" if annotation is Parameter.empty else getattr(annotation, "__name__", str(annotation))


def _fields_read(source: ParsedFile, config: str) -> dict[str, ast.expr]:
    """The attributes that the file's classes read from a config object that has no class of its own."""
    classes = [node for node in source.tree.body if isinstance(node, ast.ClassDef)]
    nodes = [inner for node in classes for inner in ast.walk(node)]
    methods = [node.func for node in nodes if isinstance(node, ast.Call)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and node not in methods]
    return {node.attr: node for node in attributes if syntax.last_name(node.value) == config}
