"""The Findings pane."""

from dataclasses import dataclass, replace

from rich.text import Text

from tdebug.protocol import requests
from tdebug.protocol.views import Diagnosis
from tdebug.render import reports
from tdebug.render.text import DIM, wrap
from tdebug.ui.panes.base import Drawing, Snapshot
from tdebug.ui.panes.lists import ListPane, ListState

SCROLL_LINES = 8


@dataclass(frozen=True)
class FindingsState(ListState):
    with_consequences: bool = False
    scroll: int = 0  # Within a finding that is taller than the box.
    finding_of_line: tuple[int, ...] = ()
    revision: int = -1  # Of the recording that was diagnosed.


class FindingsPane(ListPane[FindingsState]):
    name = "Findings"
    short_name = "Find"

    @staticmethod
    def draw(snapshot: Snapshot[FindingsState]) -> Drawing[FindingsState]:
        width, height, stop = snapshot.width, snapshot.height, snapshot.status.stop
        running = snapshot.status.state == "running"
        diagnosis = Diagnosis(snapshot.status.findings) if running else snapshot.ask(requests.ReadFindings())
        findings = diagnosis.findings
        state = replace(
            snapshot.state,
            cursor=snapshot.state.cursor.fitted(len(findings), 1),
            calls={number: finding.call for number, finding in enumerate(findings)},
            revision=snapshot.status.revision,
        )
        blocks = [[*reports.finding_lines(each, width, state.with_consequences, height), Text()] for each in findings]
        if blocks:
            blocks[-1] += reports.skipped_lines(diagnosis, width)
        elif running:
            blocks = [wrap("No fault of the loop so far. The model is checked when the program stops.", width, DIM)]
        else:
            finished = stop is not None and stop.phase == "done"
            blocks = [reports.nothing_found(diagnosis, width, "." if finished else " so far. Press c to run on.")]
        chosen = state.cursor.row
        if snapshot.focused and findings:
            blocks[chosen][0] = Text(blocks[chosen][0].plain, "reverse")
        start = sum(map(len, blocks[:chosen]))
        scroll = max(0, min(state.scroll, len(blocks[chosen]) - height))
        top = min(start, max(0, start + len(blocks[chosen]) - height)) + scroll
        shown = [(number, line) for number, block in enumerate(blocks) for line in block][top : top + height]
        state = replace(state, scroll=scroll, finding_of_line=tuple(number for number, _ in shown))
        return Drawing([line for _, line in shown], state)

    def accept(self, snapshot: Snapshot[FindingsState], drawing: Drawing[FindingsState]) -> None:
        if drawing.state.revision != self.state.revision:  # New findings put marks on the rows of their calls.
            self.host.reload_calls()
        super().accept(snapshot, drawing)

    def action_move_column(self, step: int) -> None:
        self.state = replace(self.state, with_consequences=step > 0)

    def action_move_page(self, step: int) -> None:
        self.state = replace(self.state, scroll=self.state.scroll + step * SCROLL_LINES)

    def click(self, x: int, y: int) -> None:
        if 0 <= y < len(self.state.finding_of_line):
            self.move_to(self.state.finding_of_line[y])
            self.action_open()
