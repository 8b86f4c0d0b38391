"""The Diff pane."""

from dataclasses import dataclass, replace

from rich.text import Text

from tdebug.protocol import requests
from tdebug.protocol.comparison import Comparison
from tdebug.protocol.options import Refusal
from tdebug.render import pictures, tensors, two_runs
from tdebug.render.comparison import divergence, error_plot, pair_heading, pair_row
from tdebug.render.text import DIM, fit, flow, wrap
from tdebug.ui.panes.base import Drawing, Snapshot
from tdebug.ui.panes.lists import ListPane, ListState


@dataclass(frozen=True)
class DiffState(ListState):
    comparison: Comparison | None = None  # It never changes, so it is fetched once.
    channel: int = 0


class DiffPane(ListPane[DiffState]):
    name = "Diff"

    @property
    def mode(self) -> str:
        return "runs" if self.state.comparison and self.state.comparison.runs else "diff"

    @staticmethod
    def draw(snapshot: Snapshot[DiffState]) -> Drawing[DiffState]:
        state, width, height = snapshot.state, snapshot.width, snapshot.height
        comparison = state.comparison or snapshot.ask(requests.ReadComparison())
        if runs := comparison.runs:
            lines = two_runs.verdict(comparison, runs, width)
            lines += [Text()] if height > 24 else []
            lines += two_runs.curves(comparison, runs, width, height - len(lines), snapshot.terminal)
            return Drawing(lines, replace(state, comparison=comparison))
        cursor = state.cursor if state.comparison else replace(state.cursor, row=_first_divergence(comparison))
        cursor = cursor.fitted(len(comparison.calls), max(3, height // 5))
        lines = [*_overview(snapshot, comparison), pair_heading(comparison, width)]
        state = replace(state, comparison=comparison, cursor=cursor, first_line=len(lines))
        for number in cursor.visible:
            lines.append(cursor.marked(number, pair_row(comparison, comparison.calls[number], width), snapshot.focused))
        if not comparison.calls:
            return Drawing(lines, state)
        try:
            maps, channel = _maps(replace(snapshot, state=state, height=height - len(lines)))
        except Refusal as refusal:
            maps, channel = wrap(str(refusal), width, DIM), state.channel
        return Drawing(lines + maps, replace(state, channel=channel))

    def action_first_divergence(self) -> None:
        if self.state.comparison:
            self.move_to(_first_divergence(self.state.comparison))

    def action_step_channel(self, step: int) -> None:
        self.state = replace(self.state, channel=max(0, self.state.channel + step))


def _first_divergence(comparison: Comparison) -> int:
    """Its row. The pairs are compared as text, because one that holds a NaN is not equal to itself."""
    first = repr(comparison.first_divergence)
    return next((row for row, pair in enumerate(comparison.calls) if repr(pair) == first), 0)


def _overview(snapshot: Snapshot[DiffState], comparison: Comparison) -> list[Text]:
    width, terminal = snapshot.width, snapshot.terminal
    if comparison.checkpoints:
        return divergence(comparison, width)[:5]
    if width < 100:
        return divergence(comparison, width)[:3] + error_plot(comparison, width, 4, terminal)
    half = (width - 2) // 2
    plot = error_plot(comparison, half, 8, terminal)
    return pictures.side_by_side([divergence(comparison, half)[:8], plot], half)


def _maps(snapshot: Snapshot[DiffState]) -> tuple[list[Text], int]:
    """The pair's tensor in each run and their difference, and the channel that they show."""
    terminal, channel = snapshot.terminal, snapshot.state.channel
    width, heading_lines = (snapshot.width - 4) // 3, 2 if snapshot.height > 10 else 1
    height, columns = snapshot.height - heading_lines - 1, []
    for info in snapshot.ask(requests.ReadPair(snapshot.state.cursor.row)):
        facts = [Text(fit(info.name, width).rstrip(), "bold"), *tensors.summary(info)]
        try:
            request = requests.ReadPicture(info.handle, width, height, channel=channel, half_blocks=terminal.pixels)
            picture = snapshot.ask(request)
            if picture.axes.tile is not None:
                channel = picture.order[0]
                facts.insert(1, Text(f"channel {channel}", DIM))
            body = [*pictures.draw(picture, terminal), *pictures.legend(picture, terminal, width)]
        except Refusal as refusal:
            body = wrap(str(refusal), width, DIM)
        columns.append([*flow(facts, width), Text()][:heading_lines] + body)
    return pictures.side_by_side(columns, width) if columns else [], channel
