"""One language for the console, `-c`, `--source` and the keys. A line that is no command is Python."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from rich.text import Text

from tdebug.client.debuggee import Debuggee
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import TensorInfo
from tdebug.render.text import FAULT, TerminalStyle, wrap


@dataclass
class Result:
    lines: list[Text] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)  # For `--json`.
    ok: bool = True
    moved: bool = False  # The lines describe a stop, which a screen shows by itself.
    pane: str = ""  # A screen opens this pane instead of printing the lines,
    tensor: TensorInfo | None = None  # on this tensor.
    call: int | None = None  # A screen moves its cursor here.
    leave: Literal["quit", "detach"] | None = None


@dataclass(frozen=True)
class Command:
    names: tuple[str, ...]
    usage: str
    summary: str
    run: Callable[["Console", str], Result]
    completes: Literal["modules", "python", ""]


COMMANDS: dict[str, Command] = {}
_WORD = re.compile(r"\s*([a-zA-Z]\w*)(.*)", re.DOTALL)
_PYTHON_FOLLOWS = re.compile(r"[(.\[,]|\s*([-+*/]?=)")


def command(
    names: str, usage: str, summary: str, completes: Literal["modules", "python", ""] = ""
) -> Callable[[Callable[["Console", str], Result]], Callable[["Console", str], Result]]:
    def register(run: Callable[["Console", str], Result]) -> Callable[["Console", str], Result]:
        COMMANDS.update(dict.fromkeys(names.split(), Command(tuple(names.split()), usage, summary, run, completes)))
        return run

    return register


def parse(line: str) -> tuple[Command, str]:
    found = _WORD.fullmatch(line)
    if found and found[1] in COMMANDS and not _PYTHON_FOLLOWS.match(found[2]):
        return COMMANDS[found[1]], found[2].strip()
    return COMMANDS["print"], line.strip().removeprefix("!")


class Console:
    def __init__(self, debuggee: Debuggee, terminal: TerminalStyle, width: int, height: int) -> None:
        self.debuggee, self.terminal, self.width, self.height = debuggee, terminal, width, height
        self.at: int | None = None  # The screen's cursor.
        self.move_timeout: float | None = None  # How long a move waits for the next stop.
        load_commands()

    def run(self, line: str) -> Result:
        found, argument = parse(line)
        try:
            if argument and not found.usage:
                raise Refusal(f"{found.names[0]} takes no argument (to run this line as Python, start it with !)")
            if not argument and found.usage and not re.fullmatch(r"(\[[^][]*\] ?)*", found.usage):
                raise Refusal(f"usage: {found.names[0]} {found.usage}")
            return found.run(self, argument)
        except Refusal as refusal:
            return Result(wrap(str(refusal), self.width, FAULT), {"error": str(refusal)}, ok=False)

    def complete(self, line: str) -> list[str]:
        """Whole lines that this one could become."""
        found, _ = parse(line)
        first = " " not in line.lstrip()
        modules = not first and found.completes == "modules" and " if " not in line
        word = re.search(r"\S*$" if modules else r"[\w.]*$", line)
        assert word is not None
        names = sorted(
            name for name, known in COMMANDS.items() if first and name == known.names[0] and name.startswith(line)
        )
        if (word[0] or modules) and (first or found.completes):
            with suppress(Refusal):  # The program is running, or the name before the dot does not exist.
                names += self.debuggee.ask(requests.Complete(word[0], modules, self.at))
        return [line[: word.start()] + name for name in dict.fromkeys(names)]


def load_commands() -> None:
    from tdebug.client import looking, moving  # noqa: F401 - importing them fills the table.
