"""The Source pane."""

from dataclasses import dataclass, replace

from tdebug.protocol import requests
from tdebug.render import reports
from tdebug.render.text import location
from tdebug.ui.panes.base import Drawing, Pane, Snapshot


@dataclass(frozen=True)
class SourceState:
    forward: bool = False  # Show the module's own forward, and not the line that called it.
    location: str = ""


class SourcePane(Pane[SourceState]):
    name = "Source"

    @property
    def mode(self) -> str:
        return "forward" if self.state.forward else "caller"

    @staticmethod
    def draw(snapshot: Snapshot[SourceState]) -> Drawing[SourceState]:
        source = snapshot.ask(requests.ReadSource(snapshot.selection.call, snapshot.state.forward))
        state = replace(snapshot.state, location=location(source.file, source.line))
        return Drawing(reports.source_lines(source, snapshot.height), state)

    def toggle_forward(self) -> None:
        self.state = replace(self.state, forward=not self.state.forward)
