"""What may follow a command's name. One declaration gives the usage line and parses the text."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from tdebug.protocol.options import Refusal

T = TypeVar("T")
Word = TypeVar("Word", bound=str)
# A word, with any quoted text in it kept whole, so that an option inside a Python string is not taken for one.
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_LONG_OPTION = re.compile("--[a-z]")


@dataclass(frozen=True)
class Option(Generic[T]):
    """`--name VALUE` or `--name=VALUE`. With no `value_name` it is a flag, and takes no value."""

    name: str
    convert: Callable[[str], T]
    value_name: str = ""
    listed: bool = True  # Whether the usage line shows it.

    @property
    def usage(self) -> str:
        return f"[{self.name} {self.value_name}]" if self.value_name else f"[{self.name}]"


def flag(name: str, listed: bool = True) -> Option[bool]:
    return Option(name, lambda _: True, listed=listed)


def choice(name: str, words: tuple[Word, ...]) -> Option[Word]:
    def convert(text: str) -> Word:
        for word in words:
            if word == text:
                return word
        raise Refusal(f"usage: {name} {'|'.join(words)}")

    return Option(name, convert, "|".join(words))


@dataclass(frozen=True)
class Arguments:
    text: str = ""  # What is left when the options and the condition are taken out.
    options: dict[Option[Any], Any] = field(default_factory=dict)
    condition: str = ""

    def get(self, option: Option[T]) -> T | None:
        return self.options.get(option)

    def __contains__(self, option: Option[Any]) -> bool:
        return option in self.options


@dataclass(frozen=True)
class Syntax:
    argument: str = ""  # Its name in the usage line. Empty if the command takes none.
    required: bool = False
    completes: Literal["modules", "python", ""] = ""
    options: tuple[Option[Any], ...] = ()
    conditional: bool = False  # Whether `if EXPR` may end the line.

    @property
    def usage(self) -> str:
        argument = self.argument if self.required or not self.argument else f"[{self.argument}]"
        options = [option.usage for option in self.options if option.listed]
        parts = [*options, argument, "[if EXPR]"] if self.conditional else [argument, *options]
        return " ".join(filter(None, parts))

    def parse(self, command: str, text: str) -> Arguments:
        if text and not (self.argument or self.options):
            raise Refusal(f"{command} takes no argument (to run this line as Python, start it with !)")
        head, *condition = re.split(r"\s+if\b\s*", text, maxsplit=1) if self.conditional else [text]
        rest, options = self._take_options(head) if self.options else (head, {})
        if (self.required and not rest) or (rest and not self.argument) or condition == [""]:
            raise Refusal(f"usage: {command} {self.usage}")
        return Arguments(rest, options, "".join(condition))

    def _take_options(self, text: str) -> tuple[str, dict[Option[Any], Any]]:
        known = {option.name: option for option in self.options}
        options, rest, position = {}, "", 0
        words = _WORD.finditer(text)
        for word in words:
            name, equals, value = word[0].partition("=")
            option = known.get(name)
            if option is None and not _LONG_OPTION.match(name):
                continue
            rest, position = rest + text[position : word.start()], word.end()
            if option and option.value_name and not value and (following := next(words, None)):
                value, position = following[0], following.end()
            if option is None or not (value if option.value_name else not equals):
                listed = ", ".join(each.name for each in self.options if each.listed)
                raise Refusal(f"unknown or incomplete option {word[0]}; there are: {listed}")
            options[option] = option.convert(value)
        return (rest + text[position:]).strip(), options


NOTHING = Syntax()
EXPRESSION = Syntax("EXPR", required=True, completes="python")
PATTERN = Syntax("PATTERN", required=True, completes="modules")


def optional_expression(*options: Option[Any]) -> Syntax:
    return Syntax("EXPR", completes="python", options=options)


def number(text: str) -> int:
    if not re.fullmatch(r"\d{1,15}", text):
        raise Refusal(f"expected a number, but got {text!r}")
    return int(text)


def numbers(text: str) -> list[int]:
    """Separated by spaces or commas."""
    return [number(word) for word in text.replace(",", " ").split()]


def per_axis(text: str) -> list[int | None]:
    """Numbers with commas between them. A `-` leaves one out."""
    parts = text.split(",")
    if not all(re.fullmatch(r"\d{1,12}|-", part) for part in parts):
        raise Refusal(f"expected numbers with commas between them, but got {text!r}")
    return [None if part == "-" else int(part) for part in parts]


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
