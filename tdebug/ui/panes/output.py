"""The Output pane: what the program printed, under the training curves."""

from dataclasses import dataclass, field, replace

from rich.text import Text

from tdebug.render import rows
from tdebug.render.text import DIM, wrap
from tdebug.ui.panes.base import Drawing, Pane, Snapshot
from tdebug.ui.transcript import Transcript


@dataclass(frozen=True)
class OutputState:
    transcript: Transcript = field(default_factory=Transcript)  # It grows, but it has its own lock.
    bytes_seen: int = 0
    lines_back: int = 0
    height: int = 1


class OutputPane(Pane[OutputState]):
    name = "Output"
    short_name = "Out"
    live = True

    @property
    def unread(self) -> bool:
        return self.state.bytes_seen != self.state.transcript.byte_count

    @staticmethod
    def draw(snapshot: Snapshot[OutputState]) -> Drawing[OutputState]:
        state, status, width, lines = snapshot.state, snapshot.status, snapshot.width, []
        if status.kind == "run" and status.losses and not state.lines_back:
            room = max(8, snapshot.height * 2 // 3)
            lines = rows.curves(status.losses, status.gradient_norms, width, room, snapshot.terminal)
            lines.append(Text("─" * width, DIM))
        nothing = [Text("The program has printed nothing.", DIM)]
        if status.output:
            whose = "The program's" if status.rank is None else f"Rank {status.rank}'s"
            lines += wrap(f"{whose} output is not shown here. It goes to {status.output}.", width, DIM)
            nothing = []
        state = replace(state, bytes_seen=state.transcript.byte_count, height=max(1, snapshot.height - len(lines)))
        printed = state.transcript.tail(width, state.height, state.lines_back)
        return Drawing(lines + ([*map(Text, printed)] or nothing), state)

    def action_move_row(self, step: int) -> None:
        state = self.state
        back = min(state.lines_back - step, state.transcript.line_count - state.height)
        self.state = replace(state, lines_back=max(0, back))

    def action_move_page(self, step: int) -> None:
        self.action_move_row(step * self.state.height)

    def action_move_to_end(self, step: int) -> None:
        self.action_move_row(step * self.state.transcript.line_count)
