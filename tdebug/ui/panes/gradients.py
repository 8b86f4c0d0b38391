"""The Gradients pane."""

from dataclasses import dataclass, replace

from rich.text import Text

from tdebug.client.commands.gradients import GRADIENT_ORDERS, GradientOrder
from tdebug.protocol import requests
from tdebug.render import rows
from tdebug.ui.panes.base import Drawing, Snapshot
from tdebug.ui.panes.lists import ListPane, ListState


@dataclass(frozen=True)
class GradientsState(ListState):
    order: GradientOrder = "depth"
    activations: bool = False  # Whether the table lists activations or parameters.


class GradientsPane(ListPane[GradientsState]):
    name = "Gradients"
    short_name = "Grad"

    @staticmethod
    def draw(snapshot: Snapshot[GradientsState]) -> Drawing[GradientsState]:
        state, width, height = snapshot.state, snapshot.width, snapshot.height
        flow = snapshot.ask(requests.ReadGradients(state.cursor.top, height, state.order, state.activations))
        lines = rows.gradient_plots(flow, width, max(5, min(8, height // 4)), snapshot.terminal)
        lines.append(rows.gradient_heading(width, state.activations, state.order))
        first_line, listed = len(lines), dict(enumerate(flow.rows, flow.start))
        cursor = state.cursor.fitted(flow.total, height - first_line)
        for number in cursor.visible:
            line = rows.gradient_row(listed[number], width) if number in listed else Text()
            lines.append(cursor.marked(number, line, True) if snapshot.focused else line)
        calls = {number: row.call for number, row in listed.items()}
        return Drawing(lines, replace(state, cursor=cursor, calls=calls, first_line=first_line))

    def action_next_order(self) -> None:
        following = (GRADIENT_ORDERS.index(self.state.order) + 1) % len(GRADIENT_ORDERS)
        self.state = replace(self.state, order=GRADIENT_ORDERS[following])
        self.move_to(0)

    def action_toggle_activations(self) -> None:
        self.state = replace(self.state, activations=not self.state.activations)
        self.move_to(0)
