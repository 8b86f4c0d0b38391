"""The Training pane: the timeline's curves and its map of layers, with one cursor through both."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace

from rich.text import Text

from tdebug.client.commands.timeline import EMPTY
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.timeline import LAYER_METRICS, Curves, LayerMap, LayerMetric, LayerRow
from tdebug.render import steps, timeline
from tdebug.render.steps import StepAxis
from tdebug.render.text import DIM, wrap
from tdebug.ui.panes.base import Drawing, Snapshot
from tdebug.ui.panes.lists import ListPane, ListState
from tdebug.ui.transcript import Transcript

STRIDE = 10  # The columns of a long move.


@dataclass(frozen=True)
class TrainingState(ListState):
    transcript: Transcript = field(default_factory=Transcript)  # The Output pane's.
    metric: LayerMetric = LAYER_METRICS[0]
    step: int | None = None  # The cursor. None follows the latest step.
    zoomed: bool = False  # Whether a column is one step.
    log: bool = True
    relative: bool = True
    depth: int | None = None  # None folds the modules until they fit.
    toggled: frozenset[str] = frozenset()
    sought: str = ""  # The module whose row the cursor is to move to.
    # As last drawn. They stay on show once the program has gone.
    curves: Curves = field(default_factory=lambda: Curves({}))
    layers: LayerMap | None = None
    axis: StepAxis | None = None
    stops: tuple[int, ...] = ()  # The step at which the cursor stands in each column.


class TrainingPane(ListPane[TrainingState]):
    name = "Training"
    short_name = "Train"
    live = True

    @staticmethod
    def draw(snapshot: Snapshot[TrainingState]) -> Drawing[TrainingState]:
        state, width, height = snapshot.state, snapshot.width, snapshot.height
        printed = _printed(snapshot, height // 7)
        room = height - len(printed)
        try:
            state = _fetched(snapshot, room * 3 // 5 - 4)
        except Refusal as refusal:
            if not state.curves.series:
                return Drawing(wrap(str(refusal), width, DIM), state)
        curves, layers = state.curves, state.layers
        if not curves.series or layers is None:
            return Drawing(wrap(EMPTY, width, DIM), state)
        axis = _axis(state, snapshot)
        painter = timeline.MapPainter(layers, axis, state.relative, state.log)
        lines = [*timeline.summary(curves, axis, width), *(line for n in curves.notes for line in wrap(n, width, DIM))]
        heading, kept = painter.heading(width), timeline.kept_steps(curves, axis)
        free = room - len(lines + heading + kept) - 2  # For the curves and the map, less the ruler and the readout.
        lines += timeline.main_curves(curves, axis, max(3, free * 2 // 5, free - layers.total), state.log)
        lines += [*kept, axis.ruler(), *heading]
        cursor = state.cursor.fitted(layers.total, room - len(lines) - 1)
        listed, first_line = dict(enumerate(layers.rows, layers.start)), len(lines)
        if state.sought:
            cursor = cursor.at(next((n for n, row in listed.items() if row.path == state.sought), cursor.row))
        chosen = "reverse" if snapshot.focused else "underline"
        lines += [painter.row(listed[n], chosen if n == cursor.row else "") for n in cursor.visible if n in listed]
        if cursor.row in listed:
            lines.append(painter.readout(listed[cursor.row], width))
        lines += _printed(snapshot, height - len(lines) - 1) if printed else []
        stops = _stops(curves, axis)
        return Drawing(lines, replace(state, cursor=cursor, first_line=first_line, axis=axis, stops=stops, sought=""))

    @property
    def _row(self) -> LayerRow | None:
        layers = self.state.layers
        return dict(enumerate(layers.rows, layers.start)).get(self.state.cursor.row) if layers else None

    @property
    def kept_step(self) -> int | None:
        """The one at the cursor."""
        axis = self.state.axis
        return timeline.kept_at(self.state.curves, replace(axis, cursor=self.state.step)) if axis else None

    def action_open(self) -> None:
        step = self.kept_step
        self.host.run_command(f"rewind {self.state.step or 0 if step is None else step}")

    def action_move_to_kept(self, step: int) -> None:
        kept, now = self.state.curves.kept, math.inf if self.state.step is None else self.state.step
        beyond = [each for each in kept[::step] if (each - now) * step > 0]
        self.state = replace(self.state, step=beyond[0] if beyond else self.state.step if step < 0 else None)

    def action_move_column(self, step: int) -> None:
        """Past the last step, the cursor follows the run again."""
        state, axis = self.state, self.state.axis
        if axis is None:
            return
        now = axis.last if state.step is None else state.step
        if state.zoomed:
            target = max(0, now + step)
            self.state = replace(state, step=None if target > state.stops[-1] + axis.columns else target)
            return
        stops = sorted({*state.stops, now})
        place = (bisect_right(stops, now) - 1 if step > 0 else bisect_left(stops, now)) + step
        self.state = replace(state, step=stops[max(0, place)] if place < len(stops) else None)

    def action_move_far(self, step: int) -> None:
        self.action_move_column(step * STRIDE)

    def action_move_to_end(self, step: int) -> None:
        self.state = replace(self.state, step=0 if step < 0 else None)

    def action_next_metric(self, step: int) -> None:
        metric = LAYER_METRICS[(LAYER_METRICS.index(self.state.metric) + step) % len(LAYER_METRICS)]
        self.state = replace(self.state, metric=metric, sought=self._row.path if self._row else "")

    def action_change_depth(self, step: int) -> None:
        if layers := self.state.layers:
            depth = layers.depth if self.state.depth is None else self.state.depth
            self.state = replace(self.state, depth=max(1, min(depth + step, layers.deepest)), toggled=frozenset())

    def action_toggle_fold(self) -> None:
        """Open a folded module, or fold the one that this row is in."""
        state, row = self.state, self._row
        if row is None or state.layers is None:
            return
        path = row.path if row.fold else row.path[: max(row.path.rfind("."), row.path.rfind("/") + 1, 0)]
        self.state = replace(state, toggled=state.toggled ^ {path}, depth=state.layers.depth, sought=path)

    def action_toggle_log(self) -> None:
        self.state = replace(self.state, log=not self.state.log)

    def action_toggle_relative(self) -> None:
        self.state = replace(self.state, relative=not self.state.relative)

    def action_toggle_zoom(self) -> None:
        self.state = replace(self.state, zoomed=not self.state.zoomed)

    def click(self, x: int, y: int) -> None:
        state = self.state
        if 0 <= y - state.first_line < len(state.cursor.visible):
            self.move_to(state.cursor.top + y - state.first_line)
        if state.axis and 0 <= x - state.axis.label_width < len(state.stops):
            self.state = replace(self.state, step=state.stops[x - state.axis.label_width])


def _fetched(snapshot: Snapshot[TrainingState], rows: int) -> TrainingState:
    """Rows on both sides of the visible ones come too, as the cursor may be about to scroll to them."""
    state, height = snapshot.state, snapshot.height
    request = requests.ReadLayers(
        state.metric,
        start=max(0, state.cursor.top - height),
        count=3 * height,
        depth=state.depth,
        fit=max(1, rows),
        toggled=sorted(state.toggled),
        relative=state.relative,
    )
    layers = snapshot.ask(request)
    if layers.start and len(layers.rows) < height:  # Folding has shortened the list.
        request.start = max(0, layers.total - request.count)
        layers = snapshot.ask(request)
    return replace(state, curves=snapshot.ask(requests.ReadCurves()), layers=layers)


def _axis(state: TrainingState, snapshot: Snapshot[TrainingState]) -> StepAxis:
    axis = timeline.axis_for(state.curves, state.layers, snapshot.width, snapshot.terminal)
    cursor = None if state.step is None else max(axis.first, min(state.step, axis.last))
    if not state.zoomed:
        return replace(axis, cursor=cursor)
    last = (
        axis.last if cursor is None else min(axis.last, max(cursor + axis.columns // 2, axis.first + axis.columns - 1))
    )
    return replace(axis, first=max(axis.first, last - axis.columns + 1), last=last, cursor=cursor)


def _stops(curves: Curves, axis: StepAxis) -> tuple[int, ...]:
    """In a column of many steps, the cursor stands on the one whose loss is drawn."""
    peaks = steps.peaks(curves.series.get("loss", {}).get("loss", []), axis)
    return tuple(peak[0] if peak else axis.steps_in(column).start for column, peak in enumerate(peaks))


def _printed(snapshot: Snapshot[TrainingState], count: int) -> list[Text]:
    """While the script runs, its latest output stays in sight."""
    lines = (
        snapshot.state.transcript.tail(snapshot.width, max(1, count), 0) if snapshot.status.state == "running" else []
    )
    return [Text("─" * snapshot.width, DIM), *map(Text, lines)] if lines else []
