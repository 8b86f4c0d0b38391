"""What the panes that are lists share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from rich.text import Text

from tdebug.ui.panes.base import Pane


@dataclass(frozen=True)
class ListCursor:
    """It scrolls by half a page, so that most moves repaint two lines."""

    row: int = 0
    top: int = 0
    total: int = 0
    height: int = 1

    @property
    def visible(self) -> range:
        return range(self.top, min(self.total, self.top + self.height))

    def at(self, row: int) -> "ListCursor":
        row = max(0, min(row, self.total - 1))
        top = self.top if self.top <= row < self.top + self.height else row - self.height // 2
        return replace(self, row=row, top=max(0, min(top, self.total - self.height)))

    def fitted(self, total: int, height: int) -> "ListCursor":
        return replace(self, total=total, height=max(1, height)).at(self.row)

    def marked(self, row: int, line: Text, focused: bool) -> Text:
        """The cursor is a bar while its pane has the focus, and an underline otherwise."""
        if row != self.row:
            return line
        if focused:
            return Text(line.plain, "reverse")
        line = line.copy()
        line.stylize("underline", 2)
        return line


@dataclass(frozen=True)
class ListState:
    cursor: ListCursor = ListCursor()
    calls: Mapping[int, int | None] = field(default_factory=dict)  # The call behind each row that was drawn.
    first_line: int = 0  # The line of the box on which the list starts.


State = TypeVar("State", bound=ListState)


class ListPane(Pane[State]):
    def move_to(self, row: int) -> None:
        self.state = replace(self.state, cursor=self.state.cursor.at(row))

    def action_move_row(self, step: int) -> None:
        self.move_to(self.state.cursor.row + step)

    def action_move_page(self, step: int) -> None:
        self.move_to(self.state.cursor.row + step * self.state.cursor.height)

    def action_move_to_end(self, step: int) -> None:
        self.move_to(step * self.state.cursor.total)

    def action_open(self) -> None:
        if (call := self.state.calls.get(self.state.cursor.row)) is not None:
            self.host.go_to_call(call)

    def click(self, x: int, y: int) -> None:
        cursor, line = self.state.cursor, y - self.state.first_line
        if cursor.top + line == cursor.row:
            self.action_open()
        elif line >= 0:
            self.move_to(cursor.top + line)
