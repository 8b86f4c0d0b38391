"""What every pane is made of.

A pane's state is immutable, and only the event loop replaces it: at a key, or when a drawing arrives. `draw` runs on a
worker. It sees nothing but a snapshot, may ask the program, and returns the lines with the state that fits them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from rich.text import Text

from tdebug.client.connection import Connection
from tdebug.protocol.requests import Request
from tdebug.protocol.tensors import TensorInfo
from tdebug.protocol.views import Status
from tdebug.render.text import TerminalStyle

State = TypeVar("State")
Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Selection:
    """What the user is looking at. Every pane follows it."""

    call: int | None = None  # The call under the cursor, or the visit to a line.
    unreached: str = ""  # Or the module under the cursor, if it has not been called yet.
    pinned: TensorInfo | None = None  # A tensor that a command named.
    preferred: str = ""  # The name of the tensor that the user chose. It carries over to the next call.
    names: tuple[str, ...] = ()  # The tensors on offer, as last drawn.
    shown: int = 0  # The one of those that is showing.
    variables: bool = False  # Offer the frame's variables, and not the call's tensors.
    opened: bool = False  # Offer the tensors in large containers too.
    cost: str = ""  # The figure of the profile that the calls show first, in place of their shapes.

    def of_call(self, call: int | None, unreached: str = "") -> "Selection":
        return replace(self, call=call, unreached=unreached, pinned=None)

    def of_tensor(self, number: int) -> "Selection":
        if not self.names:
            return self
        number %= len(self.names)
        name = self.names[number]
        pinned = self.pinned if self.pinned and self.pinned.name == name else None
        return replace(self, shown=number, preferred=name, pinned=pinned)


@dataclass(frozen=True)
class Snapshot(Generic[State]):
    """All that a worker may know about the screen."""

    state: State
    selection: Selection
    connection: Connection
    status: Status
    terminal: TerminalStyle
    width: int
    height: int
    focused: bool

    def ask(self, request: Request[Reply]) -> Reply:
        return self.connection.ask(request)


@dataclass(frozen=True)
class Drawing(Generic[State]):
    lines: list[Text]
    state: State
    selection: Selection | None = None  # If drawing has filled in a part of it.


class PaneHost(Protocol):
    """What a pane may ask of the screen around it."""

    selection: Selection
    source_is_large: bool
    run_command: Callable[[str], None]

    def go_to_call(self, call: int) -> None: ...

    def reload_calls(self) -> None: ...

    def query(self, pane: "Pane[Any]", work: Callable[[Snapshot[Any]], Reply], done: Callable[[Reply], object]) -> None:
        """Run `work` on the worker, then `done` on the event loop, then draw again."""


class Pane(Generic[State]):
    """Every method but `draw` runs on the event loop, and must not wait."""

    name: ClassVar[str]  # Its title, and its group in the table of actions.
    short_name: ClassVar[str] = ""
    live: ClassVar[bool] = False  # Whether it can be drawn while the program runs, or after it has gone.

    def __init__(self, host: PaneHost, state: State) -> None:
        self.host, self.state = host, state

    @property
    def mode(self) -> str:
        """Chooses its hints in the table of actions."""
        return self.name.lower()

    @staticmethod
    def draw(snapshot: Snapshot[State]) -> Drawing[State]:
        raise NotImplementedError

    def accept(self, snapshot: Snapshot[State], drawing: Drawing[State]) -> None:
        """Take what drawing has learned. If a key has changed things meanwhile, it wins: another drawing follows."""
        if self.state is snapshot.state:
            self.state = drawing.state
        if drawing.selection and self.host.selection is snapshot.selection:
            self.host.selection = drawing.selection

    def click(self, x: int, y: int) -> None:
        """The position is within the box's border."""

    def action_move_row(self, step: int) -> None:
        pass

    def action_move_column(self, step: int) -> None:
        pass

    def action_move_page(self, step: int) -> None:
        pass

    def action_move_to_end(self, step: int) -> None:
        pass

    def action_open(self) -> None:
        pass
