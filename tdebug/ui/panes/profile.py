"""The Profile pane."""

from dataclasses import dataclass, replace

from rich.text import Text

from tdebug.protocol import requests
from tdebug.render import profile as render
from tdebug.ui.panes.base import Drawing, Snapshot
from tdebug.ui.panes.lists import ListPane, ListState


@dataclass(frozen=True)
class ProfileState(ListState):
    sort: str = ""
    own: bool = False  # Whether it ranks the modules by their own figures.
    memory: bool = False  # Whether it shows memory through the step, and not the table.
    depth: int | None = None
    toggled: frozenset[str] = frozenset()  # The modules that are folded otherwise than `depth` says.
    rows: tuple[render.Row, ...] = ()


class ProfilePane(ListPane[ProfileState]):
    name = "Profile"
    short_name = "Prof"

    @property
    def mode(self) -> str:
        return "memory" if self.state.memory else "profile"

    @staticmethod
    def draw(snapshot: Snapshot[ProfileState]) -> Drawing[ProfileState]:
        state, width, height = snapshot.state, snapshot.width, snapshot.height
        found = snapshot.ask(requests.ReadProfile())
        notes = render.notes(found, width)
        if state.memory:
            return Drawing(render.memory_lines(found, width, max(2, min(10, height - 16))) or notes, state)
        depth = render.depth_that_fits(found, height - 4) if state.depth is None else state.depth
        sort = state.sort or ("forward_s" if state.own else "")
        rows = render.ranking(found, sort) if state.own else render.tree(found, depth, sort, state.toggled)
        readout_height = 2 if width >= 60 else 3
        cursor = state.cursor.fitted(len(rows), height - 1 - readout_height)
        readout = render.figures(rows[cursor.row].module, width) + [Text()] * readout_height
        heading, *lines = render.table(found, [rows[number] for number in cursor.visible], width, sort)
        # Only the name, since a reversed bar would show the rest of the share.
        lines[cursor.row - cursor.top].stylize("reverse" if snapshot.focused else "underline", 0, render.NAME)
        state = replace(state, cursor=cursor, depth=depth, rows=tuple(rows), first_line=readout_height + 1)
        return Drawing([*readout[:readout_height], heading, *lines, *notes], state)

    @property
    def _row(self) -> render.Row | None:
        return next(iter(self.state.rows[self.state.cursor.row :]), None)

    def action_next_order(self) -> None:
        orders = ("", *render.FIELDS)
        self.state = replace(self.state, sort=orders[(orders.index(self.state.sort) + 1) % len(orders)])
        self.host.selection = replace(self.host.selection, cost=self.state.sort or "forward_s")
        self.move_to(0)

    def action_toggle_own(self) -> None:
        self.state = replace(self.state, own=not self.state.own)
        self.move_to(0)

    def action_toggle_memory(self) -> None:
        self.state = replace(self.state, memory=not self.state.memory)

    def action_change_depth(self, step: int) -> None:
        is_possible = step < 0 or any(row.fold == "closed" for row in self.state.rows)
        depth = max(1, (self.state.depth or 1) + step * is_possible)
        self.state = replace(self.state, depth=depth, toggled=frozenset())

    def action_move_column(self, step: int) -> None:
        if (row := self._row) and row.fold == ("closed" if step > 0 else "open"):
            self.state = replace(self.state, toggled=self.state.toggled ^ {row.module.module})

    def action_open(self) -> None:
        if (row := self._row) and row.module.module and row.module.calls:
            self.host.run_command(f"select {row.module.module}")
