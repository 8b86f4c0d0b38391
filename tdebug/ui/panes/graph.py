"""The Graph pane."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import GraphRow, GraphRows
from tdebug.render import rows
from tdebug.ui.panes.base import Drawing, Snapshot
from tdebug.ui.panes.lists import ListPane, ListState


@dataclass(frozen=True)
class GraphState(ListState):
    depth: int | None = None  # Modules this deep are folded.
    toggled: frozenset[int] = frozenset()  # Calls that are folded the other way.
    followed: object = None  # The stop and the selection that the cursor last went to.
    sought: int | None = None  # A call that the cursor has yet to go to.
    rows: Mapping[int, GraphRow] = field(default_factory=dict)
    deepest: int = 1


class GraphPane(ListPane[GraphState]):
    name = "Graph"

    @staticmethod
    def draw(snapshot: Snapshot[GraphState]) -> Drawing[GraphState]:
        state, selection, height = snapshot.state, snapshot.selection, snapshot.height
        handle = selection.pinned.handle if selection.pinned else None

        def read(at: int | None, start: int | None, count: int) -> GraphRows:
            return snapshot.ask(requests.ReadGraph(handle, at, start, count, state.depth, sorted(state.toggled)))

        cursor = state.cursor.fitted(state.cursor.total, height)
        followed = snapshot.status.serial, selection.call, handle, state.depth
        if followed != state.followed or state.sought is not None:
            first = read(selection.call if state.sought is None else state.sought, None, 1)
            cursor = cursor.fitted(first.total, height).at(first.total if first.found is None else first.found)
        listed = read(selection.call, cursor.top, height)
        if not listed.rows:
            raise Refusal("No autograd graph has been built so far.")
        cursor, numbered = cursor.fitted(listed.total, height), dict(enumerate(listed.rows, listed.start))
        lanes = max(3, *(len(row.lanes) for row in listed.rows))
        lines = [rows.graph_row(row, snapshot.width, lanes) for row in listed.rows]
        if snapshot.focused:
            lines = [cursor.marked(number, line, True) for number, line in zip(numbered, lines)]
        calls = {number: row.call for number, row in numbered.items()}
        drawn = replace(state, cursor=cursor, calls=calls, rows=numbered, deepest=listed.deepest)
        return Drawing(lines, replace(drawn, followed=followed, sought=None))

    def action_change_depth(self, step: int) -> None:
        state = self.state
        depth = (state.deepest + 1 if state.depth is None else state.depth) + step
        self.state = replace(state, depth=None if depth > state.deepest else max(1, depth), toggled=frozenset())

    def action_move_column(self, step: int) -> None:
        """Left folds the module around the row, and right unfolds a folded row."""
        row = self.state.rows.get(self.state.cursor.row)
        if row is None or (step > 0 and not row.folded):
            return
        if (call := row.call if step > 0 else row.owner) is not None:
            self.state = replace(self.state, toggled=self.state.toggled ^ {call}, sought=call)
