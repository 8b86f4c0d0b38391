"""What the panes share. `key` and `click` run on the event loop, and must not wait; `draw` may ask the program."""

from collections.abc import Callable
from typing import TypeVar

from rich.text import Text

from tdebug.client.debuggee import Debuggee
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import Request
from tdebug.protocol.tensors import TensorInfo
from tdebug.protocol.views import CallDetail
from tdebug.render.text import TerminalStyle

Reply = TypeVar("Reply")
MOVES = {"up": -1, "k": -1, "down": 1, "j": 1}
SIDES = {"left": -1, "right": 1}


class Context:
    def __init__(self, debuggee: Debuggee, terminal: TerminalStyle) -> None:
        self.debuggee, self.terminal = debuggee, terminal
        self.at: int | None = None  # The call under the cursor.
        self.ahead = ""  # Or the module under it, if that has not been reached.
        self.pinned: TensorInfo | None = None  # A tensor that a command named.
        self.chosen = ""  # The name of the tensor that the user picked; it carries over to the next call.
        self.later: Callable[[Callable[[], object]], None] = lambda work: (
            None
        )  # On the drawing thread, before it draws.
        self.jump: Callable[[int], None] = lambda call: None
        self._detail: tuple[object, CallDetail] | None = None
        self._names: list[str] = []
        self._shown = 0

    def ask(self, request: Request[Reply]) -> Reply:
        return self.debuggee.ask(request)

    def detail(self) -> CallDetail:
        if self.ahead:
            raise Refusal(f"{self.ahead} has not been reached. Press u to run to it, or b to set a breakpoint.")
        key = id(self.debuggee.current), self.debuggee.status.revision, self.at
        if self._detail is None or self._detail[0] != key:
            try:
                self._detail = key, self.ask(requests.Describe(self.at))
            except Refusal:
                if self.pinned is None:
                    raise
                return CallDetail(call=-1, title="")
        return self._detail[1]

    def tensors(self) -> tuple[list[TensorInfo], int]:
        """The call's tensors, and which of them is shown."""
        tensors, stop = list(self.detail().tensors), self.debuggee.status.stop
        if self.pinned and not any(each.name == self.pinned.name for each in tensors):
            tensors.append(self.pinned)
        if not tensors:
            raise Refusal("this call has no tensors")
        names = self._names = [each.name for each in tensors]
        in_backward = stop is not None and stop.phase == "backward" and stop.call == self.at
        wanted = [self.pinned.name if self.pinned else self.chosen, "grad_out" * in_backward]
        outputs = [number for number, each in enumerate(tensors) if each.role == "out"]
        self._shown = next((names.index(name) for name in wanted if name in names), outputs[0] if outputs else 0)
        return tensors, self._shown

    def choose(self, number: int, relative: bool) -> None:
        if self._names:
            self._shown = (number + self._shown * relative) % len(self._names)
            self.chosen = self._names[self._shown]
            if self.pinned and self.pinned.name != self.chosen:
                self.pinned = None


class Page:
    name = ""
    hint = ""

    def __init__(self, context: Context) -> None:
        self.context = context

    def draw(self, width: int, height: int, focused: bool) -> list[Text]:
        raise NotImplementedError

    def key(self, key: str) -> bool:
        """False if the key means nothing here."""
        return False

    def click(self, x: int, y: int) -> None:
        """Most pages have nothing to pick."""


class Scroller:
    """A cursor in a list. It scrolls by half a page, so that most moves repaint two lines."""

    def __init__(self) -> None:
        self.cursor = self.top = self.total = 0
        self.height = 1

    def key(self, key: str) -> bool:
        far = {"pageup": -self.height, "pagedown": self.height, "home": -self.total, "end": self.total}
        step = MOVES.get(key) or far.get(key)
        if step is not None:
            self.move_to(self.cursor + step)
        return step is not None

    def move_to(self, row: int) -> None:
        self.cursor = max(0, min(row, self.total - 1))
        if not self.top <= self.cursor < self.top + self.height:
            self.top = self.cursor - self.height // 2
        self.top = max(0, min(self.top, self.total - self.height))

    def fit(self, total: int, height: int) -> range:
        """The rows in view."""
        self.total, self.height = total, max(1, height)
        self.move_to(self.cursor)
        return range(self.top, min(total, self.top + self.height))

    def marked(self, row: int, line: Text, focused: bool) -> Text:
        """The cursor is a bar while its pane has the keys, and an underline otherwise."""
        if row != self.cursor:
            return line
        if focused:
            return Text(line.plain, "reverse")
        line = line.copy()
        line.stylize("underline", 2)
        return line


class Indexer:
    """The position along the axes that are not drawn."""

    def __init__(self) -> None:
        self.shape: tuple[int, ...] = ()
        self.index: list[int] = []
        self.others: list[int] = []
        self._stepped = 0

    @property
    def stepped(self) -> int | None:
        return self.others[self._stepped % len(self.others)] if self.others else None

    def fit(self, shape: tuple[int, ...]) -> bool:
        """Keep the position for a tensor of the same rank. True if the rank is new."""
        fresh = len(shape) != len(self.shape)
        self.index = [0] * len(shape) if fresh else [max(0, min(at, size - 1)) for at, size in zip(self.index, shape)]
        self.shape = shape
        return fresh

    def drawn(self, axes: tuple[int | None, ...]) -> None:
        self.others = [axis for axis, size in enumerate(self.shape) if axis not in axes and size > 1]

    def move(self, axis: int | None, step: int) -> None:
        if axis is not None and axis < len(self.index):
            self.index[axis] = max(0, min(self.index[axis] + step, self.shape[axis] - 1))

    def key(self, key: str) -> bool:
        if key == "a":
            self._stepped += 1
        elif key in ("+", "=", "-"):
            self.move(self.stepped, -1 if key == "-" else 1)
        return key in ("a", "+", "=", "-")

    def cycle(self, axes: list[int | None], role: int, optional: bool) -> None:
        """Give a role the next axis. A role that had that axis takes this one's old axis."""
        choices: list[int | None] = [*range(len(self.shape)), *[None] * optional]
        if axes[role] in choices:
            new = choices[(choices.index(axes[role]) + 1) % len(choices)]
            while new is not None and axes[role] is None and new == axes[-1]:  # There must be columns.
                new = choices[(choices.index(new) + 1) % len(choices)]
            if new is not None and new in axes:
                axes[axes.index(new)] = axes[role]
            axes[role] = new
