"""What the user asked for on the command line, and what the loader asks back."""

import shlex
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace


class LoadOptions(Struct, kw_only=True):
    """How to build a model and its inputs. Each string is as the user typed it."""

    target: str
    inputs: list[str] = []  # -i
    arguments: list[str] = []  # -a
    defines: list[str] = []  # --define
    setup: list[str] = []
    weights: str | None = None
    tokenizer: str | None = None
    loss: str | None = None
    mode: Literal["train", "eval"] | None = None
    device: str | None = None
    dtype: str | None = None
    autocast: str | None = None
    seed: int = 0


class FormField(Struct):
    """One thing that the loader could not work out. The answer becomes `FLAG NAME=ANSWER`."""

    flag: Literal["-a", "-i", "--define"]
    name: str
    suggestion: str = ""
    hint: str = ""


class Question(Struct):
    """Either a picker of targets, or a form."""

    prompt: str
    targets: list[str] = []
    blanks: list[FormField] = []  # the form
    fields: dict[str, list[FormField]] = {}  # for each of the targets that needs arguments, its form

    def options_for(self, target: str, options: LoadOptions) -> LoadOptions:
        """The options that open one of the targets with its suggested values."""
        fields = self.fields.get(target, [])
        return answered(replace(options, target=target), fields, suggested_values(fields))


class Refusal(Exception):
    """tdebug cannot do what was asked. The message names the cause and is shown with no traceback."""

    def __init__(self, message: str, question: Question | None = None) -> None:
        super().__init__(message)
        self.question = question


def answered(options: LoadOptions, fields: list[FormField], values: list[str]) -> LoadOptions:
    """The options with a value for each field. An empty value changes nothing."""
    for field, value in zip(fields, values):
        if value.strip():
            option = {"-a": "arguments", "-i": "inputs", "--define": "defines"}[field.flag]
            others = [item for item in getattr(options, option) if not item.startswith(f"{field.name}=")]
            options = replace(options, **{option: [*others, f"{field.name}={value.strip()}"]})
    return options


def suggested_values(fields: list[FormField]) -> list[str]:
    """Each field's suggestion, or a word for the user to replace."""
    return [field.suggestion or ("SHAPE" if field.flag == "-i" else "VALUE") for field in fields]


def command_line(options: LoadOptions) -> str:
    """The `tdebug ...` line that asks for the same, quoted for a shell."""
    flags: dict[str, list[str] | list[str | None]] = {
        "-a": options.arguments,
        "--define": options.defines,
        "-i": options.inputs,
        "--setup": options.setup,
        "--weights": [options.weights],
        "--tokenizer": [options.tokenizer],
        "--loss": [options.loss],
        "--device": [options.device],
        "--dtype": [options.dtype],
        "--autocast": [options.autocast],
        "--seed": [str(options.seed) if options.seed else None],
    }
    words = ["tdebug", options.target]
    for flag, values in flags.items():
        for value in filter(None, values):
            # A separate word that starts with a dash would be read as another option.
            words += [f"{flag}={value}"] if value.startswith("-") else [flag, value]
    return shlex.join(words + ([f"--{options.mode}"] if options.mode else []))
