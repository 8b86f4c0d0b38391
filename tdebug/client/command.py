"""What a command is: its declaration, what it is given, and what it returns."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from rich.text import Text

from tdebug.client.debuggee import Debuggee
from tdebug.client.syntax import NOTHING, Arguments, Syntax, unquoted
from tdebug.protocol import requests
from tdebug.protocol.tensors import TensorInfo
from tdebug.render.text import DIM, TerminalStyle, wrap

Reply = TypeVar("Reply")
ROW_LIMIT = 5000  # The most rows that a command lists.


@dataclass
class CommandResult:
    lines: list[Text] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)  # For `--json`.
    ok: bool = True
    moved: bool = False  # The lines describe a stop, which a screen shows by itself.
    pane: str = ""  # A screen opens this pane instead of printing the lines.
    tensor: TensorInfo | None = None  # The tensor for that pane to show.
    call: int | None = None  # A screen moves its cursor here.
    leave: Literal["quit", "detach"] | None = None


@dataclass
class CommandContext:
    """The program that commands act on, and the room for their results."""

    debuggee: Debuggee
    terminal: TerminalStyle
    width: int
    height: int
    at: int | None = None  # The call under the screen's cursor.
    move_timeout: float | None = None  # How many seconds a move waits for the next stop.

    def ask(self, request: requests.Request[Reply]) -> Reply:
        return self.debuggee.ask(request)

    def resolve(self, expression: str) -> TensorInfo:
        return self.ask(requests.Resolve(expression, self.at))

    def path(self, text: str) -> str:
        """Absolute, because the program may be in another directory. On another machine, that one counts."""
        return unquoted(text) if self.debuggee.current.host else os.path.abspath(os.path.expanduser(unquoted(text)))

    def write_file(self, request: requests.Request[str]) -> CommandResult:
        host = self.debuggee.current.host
        return self.message((host and f"on {host}: ") + self.ask(request))

    def message(self, text: str) -> CommandResult:
        return CommandResult(wrap(text, self.width), {"text": text})


Handler = Callable[[CommandContext, Arguments], CommandResult]


@dataclass(frozen=True)
class Command:
    names: tuple[str, ...]  # The first is its name, and the others are short forms.
    summary: str
    syntax: Syntax
    run: Handler
    yields_to_variable: bool = False  # Its word was once plain Python, and stays so where it is the user's variable.

    @property
    def name(self) -> str:
        return self.names[0]


class CommandGroup(list[Command]):
    """The commands of one subject, in the order in which `help` lists them."""

    def command(
        self, names: str, summary: str, syntax: Syntax = NOTHING, yields_to_variable: bool = False
    ) -> Callable[[Handler], Handler]:
        def register(run: Handler) -> Handler:
            self.append(Command(tuple(names.split()), summary, syntax, run, yields_to_variable))
            return run

        return register


def rows_left_out(count: int) -> list[Text]:
    return [Text(f"and {count} more", DIM)] if count > 0 else []
