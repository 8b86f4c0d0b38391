"""The Source pane."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rich.text import Text

from tdebug.protocol import requests
from tdebug.protocol.views import SourceLine, SourceText
from tdebug.render.source import source_rows
from tdebug.render.text import DIM, location
from tdebug.ui.panes.base import Drawing, Pane, Snapshot

CONTEXT = 2  # How many lines stay in view after the cursor.


@dataclass(frozen=True)
class SourceState:
    forward: bool = False  # Show the module's own forward, and not the line that called it.
    drawn_for: object = None  # When that changes, the cursor goes back to the current line.
    file: str = ""
    title: Text = field(default_factory=Text)
    cursor: int = 1
    top: int = 1
    total: int = 1
    lines: Mapping[int, SourceLine] = field(default_factory=dict)
    numbers: tuple[int, ...] = ()  # The line on each row of the box.


class SourcePane(Pane[SourceState]):
    name = "Source"

    @property
    def mode(self) -> str:
        return "forward" if self.state.forward else "caller"

    @property
    def line(self) -> SourceLine | None:
        return self.state.lines.get(self.state.cursor)

    @staticmethod
    def subject(snapshot: Snapshot[SourceState]) -> object:
        return snapshot.selection.call, snapshot.status.serial, snapshot.state.forward

    @staticmethod
    def draw(snapshot: Snapshot[SourceState]) -> Drawing[SourceState]:
        state, height, subject = snapshot.state, snapshot.height, SourcePane.subject(snapshot)
        cursor = state.cursor if state.drawn_for == subject and snapshot.focused else None
        source = snapshot.ask(requests.ReadSource(snapshot.selection.call, state.forward, height, cursor))
        cursor = min(cursor or source.line, source.total)
        is_definition = source.end and cursor == source.line
        top = cursor if is_definition else _top(source, cursor, state.top if state.file == source.file else 0, snapshot)
        by_line = source_rows(source, snapshot.width, range(top, top + height), cursor if snapshot.focused else None)
        rows = [(number, row) for number, own in by_line.items() for row in own][:height]
        state = replace(
            state,
            drawn_for=subject,
            file=source.file,
            title=Text.assemble((location(source.file, source.line), "bold"), (f"  {source.function}".rstrip(), DIM)),
            cursor=cursor,
            top=top,
            total=source.total,
            lines={line.number: line for line in source.lines},
            numbers=tuple(number for number, _ in rows),
        )
        return Drawing([row for _, row in rows], state)

    def toggle_forward(self) -> None:
        self.state = replace(self.state, forward=not self.state.forward)

    def show_current_line(self) -> None:
        self.state = replace(self.state, forward=False)

    def click(self, x: int, y: int) -> None:
        if 0 <= y < len(self.state.numbers):
            self.state = replace(self.state, cursor=self.state.numbers[y])

    def action_move_row(self, step: int) -> None:
        self.state = replace(self.state, cursor=max(1, min(self.state.cursor + step, self.state.total)))

    def action_move_page(self, step: int) -> None:
        self.action_move_row(step * max(1, len(set(self.state.numbers)) - 1))

    def action_move_to_end(self, step: int) -> None:
        self.action_move_row(step * self.state.total)

    def action_move_column(self, step: int) -> None:
        if self.line and (visit := self.line.neighbours[step > 0]) is not None:
            self.show_current_line()
            self.host.go_to_call(visit)

    def action_open(self) -> None:
        if self.line and self.line.visit is not None:
            self.show_current_line()
            self.host.source_is_large = self.line.first_call is None
            self.host.go_to_call(self.line.visit if self.line.first_call is None else self.line.first_call)


def _top(source: SourceText, cursor: int, earlier: int, snapshot: Snapshot[SourceState]) -> int:
    """The first line to show. It stays while the cursor is in view, so that most steps repaint two lines."""
    height = snapshot.height
    rows = source_rows(source, snapshot.width, range(max(1, cursor - height), cursor + height))

    def rows_in(first: int, last: int) -> int:
        return sum(len(rows.get(number, ())) for number in range(first, last + 1))

    tops = range(max(1, cursor - height), cursor + 1)
    is_full = earlier == 1 or rows_in(earlier, cursor + height) >= height
    if earlier in tops and earlier <= max(1, cursor - 1) and is_full and rows_in(earlier, cursor + CONTEXT) <= height:
        return earlier
    # The lines that have run are the ones with values, so they get more of the room.
    above = max((height - rows_in(cursor, cursor)) * 2 // 3, height - rows_in(cursor, cursor + height), 0)
    return next(top for top in tops if rows_in(top, cursor - 1) <= above)
