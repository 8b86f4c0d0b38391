"""The Calls pane. It moves and repaints from the rows that it has, so it answers while the program is busy."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rich.text import Text

from tdebug.protocol import requests
from tdebug.protocol.profile import ModuleCost
from tdebug.protocol.views import CallRow, Stop
from tdebug.render import rows
from tdebug.render.text import DIM, SUSPECT
from tdebug.ui import actions
from tdebug.ui.panes.base import Drawing, Snapshot
from tdebug.ui.panes.lists import ListPane, ListState
from tdebug.ui.widgets import Content


@dataclass(frozen=True)
class CallsState(ListState):
    filter: str = ""
    rows: Mapping[int, CallRow] = field(default_factory=dict)  # Those that have been fetched, by their number.
    version: object = None  # Of the recording that they came from. None makes the next drawing fetch them again.
    dropped: int = 0
    whole: ModuleCost | None = None
    sought: int | None = None  # A call that the cursor has yet to go to.
    moved: bool = False  # The cursor is on a row that has not been fetched, so the selection has yet to follow it.


class CallsPane(ListPane[CallsState]):
    name = "Calls"

    @property
    def row(self) -> CallRow | None:
        return self.state.rows.get(self.state.cursor.row)

    @property
    def cursor_is_placed(self) -> bool:
        return self.state.sought is None and not self.state.moved

    @staticmethod
    def draw(snapshot: Snapshot[CallsState]) -> Drawing[CallsState]:
        """Only fetches the rows. `content` makes the lines, on the event loop."""
        state, height = snapshot.state, snapshot.height
        version = snapshot.connection, snapshot.status.revision
        known = state.rows if version == state.version else {}
        cursor = state.cursor.fitted(state.cursor.total, height)
        if known and state.sought is None and all(number in known for number in cursor.visible):
            return Drawing([], replace(state, cursor=cursor))
        start = max(0, cursor.top - height // 2)
        listed = snapshot.ask(requests.ListCalls(start, 2 * height + 1, state.sought, state.filter))
        cursor = cursor.fitted(listed.total, height)
        state = replace(
            state,
            cursor=cursor if listed.found is None else cursor.at(listed.found),
            rows={**known, **dict(enumerate(listed.rows, listed.start))},
            version=version,
            dropped=listed.dropped,
            whole=listed.whole,
            sought=None,
            moved=state.moved and listed.total > 0,
        )
        return Drawing([], state)

    def accept(self, snapshot: Snapshot[CallsState], drawing: Drawing[CallsState]) -> None:
        super().accept(snapshot, drawing)
        self._select_row()

    def content(self, width: int, height: int, focused: bool, stop: Stop | None) -> Content:
        state = self.state
        cursor = state.cursor.fitted(state.cursor.total, height)
        columns = rows.call_columns(width, state.rows.values())
        first = self.host.selection.cost
        costs = rows.CostColumns(state.whole, width, first, state.rows.values()) if state.whole and first else None
        lines = []
        for number in cursor.visible:
            row = state.rows.get(number)
            current = bool(row and stop and row.call is not None and row.call == stop.call)
            if row is None:
                line = Text("  …", DIM)
            else:
                line = costs.row(row, current) if costs else rows.call_row(row, width, columns, current)
            lines.append(cursor.marked(number, line, focused))
        title = Text.assemble((self.name, "bold"))
        if state.filter:
            title.append(f" /{state.filter}", SUSPECT)
            lines = lines or [Text("  no match", DIM)]
        if state.dropped:
            title.append(f" ({state.dropped} dropped)", SUSPECT)
        column_names = "".join(f" {name}".rjust(rows.NUMBER, "─") for name in columns)
        return Content(lines, title, costs.heading if costs else column_names, actions.hints(self.mode, self.name))

    def reload(self) -> None:
        self.state = replace(self.state, version=None)

    def seek(self, call: int | None) -> None:
        self.state = replace(self.state, sought=call, moved=False)

    def start_over(self) -> None:
        """Go to the first of a new set of rows."""
        self.state = replace(self.state, rows={}, version=None)
        self.move_to(0)

    def set_filter(self, text: str) -> None:
        self.state = replace(self.state, filter=text, version=None)
        if text:
            self.start_over()
        else:
            self.seek(self.host.selection.call)

    def move_to(self, row: int) -> None:
        self.state = replace(self.state, cursor=self.state.cursor.at(row), sought=None, moved=True)
        self._select_row()

    def _select_row(self) -> None:
        if self.state.moved and (row := self.row):
            self.host.selection = self.host.selection.of_call(row.call, row.pattern if row.call is None else "")
            self.state = replace(self.state, moved=False)

    def action_unfold(self) -> None:
        self._set_folding(open=True)

    def action_fold(self) -> None:
        row, known = self.row, self.state.rows
        if row is None or row.call is None or row.fold == "open":
            self._set_folding(open=False)
        else:
            above = range(self.state.cursor.row - 1, -1, -1)
            self.move_to(next((n for n in above if n not in known or known[n].depth < row.depth), 0))

    def action_open(self) -> None:
        self._set_folding(open=self.row is not None and self.row.fold != "open")

    def _set_folding(self, open: bool) -> None:
        if self.row is not None and self.row.call is not None:
            request = requests.Fold(self.row.call, open)
            self.host.query(self, lambda snapshot: snapshot.ask(request), lambda _: self.reload())
