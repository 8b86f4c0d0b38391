"""The lines of the timeline: a summary, curves by step, and a map of layers by step."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from tdebug.protocol.timeline import TIME_PARTS, Curves, LayerMap, LayerRow, Mark, Reading, RunMetric
from tdebug.render import steps
from tdebug.render.steps import FIGURE_WIDTH, Cell, Scale, StepAxis, greatest
from tdebug.render.text import (
    ACCENT,
    DIM,
    FAULT,
    GOOD,
    GRADIENT,
    QUIET,
    SUSPECT,
    TerminalStyle,
    figure,
    fit,
    flow,
    printable,
    size_in_bytes,
)

AVERAGED_STEPS = 32
BRIDGED_SAMPLES = 4  # Models that take turns miss a few samples each. A longer gap in a row stays empty.
MULTIPLES = (0.3, 2, 4, 10)  # Where one shade of the map ends and the next begins.
TITLES = {"update": "update / weight", "grad": "gradient norm", "weight": "weight norm", "out": "output RMS"}
_MARKS = {"skipstep": "∅", "rollback": "◀"}
_SHADES = {False: "·░▒▓█", True: ".:+*#"}
_COLORS = (ACCENT, QUIET, "color(178)", SUSPECT, "color(202)")


def _seconds(seconds: float) -> str:
    return f"{figure(seconds)} s" if seconds >= 1 else f"{figure(1000 * seconds)} ms"


class _Look(NamedTuple):
    title: str
    style: str
    written: Callable[[float], str] = figure
    may_be_log: bool = False


_LOOKS: dict[RunMetric, _Look] = {
    "loss": _Look("loss", ACCENT, may_be_log=True),
    "gradnorm": _Look("gradient norm", GRADIENT, may_be_log=True),
    "lr": _Look("lr", GOOD),
    "scale": _Look("loss scale", QUIET, may_be_log=True),
    "time": _Look("time", DIM, _seconds),
    "memory": _Look("memory", DIM, size_in_bytes),
}


def axis_for(curves: Curves, layers: LayerMap | None, width: int, terminal: TerminalStyle) -> StepAxis:
    """For the whole run."""
    ends = [each[end][0] for series in curves.series.values() for each in series.values() for end in (0, -1)]
    ends += layers.steps if layers else []
    longest = max((cell_len(row.path) + 3 for row in layers.rows), default=0) if layers else 0
    label_width = max(18, min(longest, width // 3))
    columns = max(8, width - label_width - FIGURE_WIDTH)
    return StepAxis(min(ends, default=0), max(ends, default=0), label_width, columns, terminal)


def summary(curves: Curves, axis: StepAxis, width: int) -> list[Text]:
    """The speed of the steps up to the cursor, and where their time went."""
    step, times = axis.last if axis.cursor is None else axis.cursor, curves.series.get("time", {})
    items = [Text(f"step {step:,}", "bold")]
    totals = [reading for reading in times.get("time", []) if reading[0] <= step][-AVERAGED_STEPS:]
    if step <= curves.thinned_until:  # What is left of those steps are their extremes, whose mean would mislead.
        totals = []
    totals = [reading for reading in totals if reading[0] > max(0, curves.thinned_until)]  # The first one warms up.
    if seconds := sum(spent for _, spent in totals):
        rate, (first, last) = len(totals) / seconds, (totals[0][0], totals[-1][0])
        items.append(Text(f"{figure(rate)} steps/s" if rate >= 1 else f"{figure(1 / rate)} s/step"))
        for part in TIME_PARTS[:-1]:
            if spent := sum(spent for at, spent in times.get(part, []) if first <= at <= last):
                items.append(
                    Text.assemble((f"{part} ", DIM), f"{'≈' if curves.asynchronous else ''}{spent / seconds:.0%}")
                )
    for name, readings in curves.series.get("memory", {}).items():
        if reading := _nearest(readings, step):
            items.append(Text.assemble(size_in_bytes(reading[1]), (" on the device" if name == "device" else "", DIM)))
    return flow(items, width)


def _nearest(readings: list[Reading], step: int) -> Reading | None:
    """The one of this step, or else the latest before it."""
    place = bisect_right(readings, step, key=lambda reading: reading[0])
    return readings[place - 1] if place else None


def _figure_at_cursor(readings: list[Reading], axis: StepAxis, written: Callable[[float], str]) -> Text:
    reading = _nearest(readings, axis.last if axis.cursor is None else axis.cursor)
    if reading is None:
        return Text()
    text = written(reading[1]) if math.isfinite(reading[1]) else figure(reading[1])
    if axis.cursor is not None and reading[0] != axis.cursor:
        return Text(f"≈{text}", DIM)
    return Text(text, "" if math.isfinite(reading[1]) else FAULT)


def curve(metric: RunMetric, name: str, readings: list[Reading], axis: StepAxis, height: int, log: bool) -> list[Text]:
    look, columns = _LOOKS[metric], steps.peaks(readings, axis)
    sporadic = name == "evaluation"
    figures = [each and each[1] for each in columns] if sporadic else steps.bridged(columns, readings, axis)
    drawn = [each for each in figures if each is not None]
    scale = Scale.of(drawn, log and look.may_be_log, from_zero=not look.may_be_log)
    title = look.title if name == metric else "device memory" if name == "device" else name
    room = axis.label_width - 1
    labels = [Text(fit(title, room).rstrip(), "bold" if height > 1 else ""), *(Text() for _ in range(height - 1))]
    if scale.log and len(title) + 4 <= room:
        labels[0].append(" log", f"not bold {DIM}")
    if height > 2 and axis.last - axis.first >= axis.columns:  # Or the scale's low end would read as the least figure.
        labels[0].append(" peaks" if labels[0].cell_len + 6 <= room else "", f"not bold {DIM}")
    if height > 2:
        labels[1], labels[-1] = (Text(f"{name} {look.written(end)}".rjust(room), DIM) for name, end in _ends(scale))
    at_cursor = [_figure_at_cursor(readings, axis, look.written), *[None] * (height - 1)]
    column = None if axis.cursor is None else axis.column_of(axis.cursor)
    rows = steps.bars(figures, scale, height, look.style)
    return [axis.line(label, cells, shown, column) for label, cells, shown in zip(labels, rows, at_cursor)]


def _ends(scale: Scale) -> list[tuple[str, float]]:
    return [("↑", scale.high), ("↓", scale.low)]


def main_curves(curves: Curves, axis: StepAxis, room: int, log: bool) -> list[Text]:
    """As many as fit in `room` lines, the most telling first. The loss takes what is left."""
    series = curves.series
    memory = "device" if "device" in series.get("memory", {}) else "memory"
    wanted: list[tuple[RunMetric, str]] = [("gradnorm", "gradnorm"), ("lr", "lr"), ("scale", "scale")]
    wanted += [("time", "time"), ("memory", memory), ("time", "evaluation"), ("lr", "lr 1")]
    others = [(metric, name) for metric, name in wanted if name in series.get(metric, {})][: room // 2]
    others.sort(key=lambda each: [metric for metric, _ in wanted].index(each[0]))  # A metric's series stay together.
    lines = []
    if "loss" in series:
        lines += curve("loss", "loss", series["loss"]["loss"], axis, max(1, min(10, room - len(others))), log)
    for metric, name in others:
        lines += curve(metric, name, series[metric][name], axis, 1, log)
    return lines


def kept_steps(curves: Curves, axis: StepAxis) -> list[Text]:
    """Where `rewind` can go, and where the user has changed the run. At the right is the step that the cursor names."""
    if not (curves.kept or curves.marks):
        return []
    cells: list[Cell] = [(" ", "")] * axis.columns
    marks = [(mark.step, _MARKS[mark.kind], SUSPECT) for mark in curves.marks]
    for step, glyph, style in [*((step, "◆", GOOD) for step in curves.kept), *marks]:
        if axis.first <= step <= axis.last + 1:
            cells[axis.column_of(step)] = glyph, style
    column, target = None if axis.cursor is None else axis.column_of(axis.cursor), kept_at(curves, axis)
    lines = [axis.line(Text("kept"), cells, Text("" if target is None else f"◆ {target:,}"), column)]
    said = [Text.assemble((f"{_MARKS[mark.kind]} ", SUSPECT), (mark_text(mark), DIM)) for mark in curves.marks[-3:]]
    return lines + (flow(said, axis.label_width + axis.columns + FIGURE_WIDTH) if said else [])


def kept_at(curves: Curves, axis: StepAxis) -> int | None:
    """The latest kept step that is drawn at or before the cursor."""
    limit = math.inf if axis.cursor is None else max(axis.cursor, axis.steps_in(axis.column_of(axis.cursor))[-1])
    return max((step for step in curves.kept if step <= limit), default=None)


def mark_text(mark: Mark) -> str:
    return f"step {mark.step:,} " + ("skipped" if mark.target is None else f"rolled back to {mark.target:,}")


def extremes(metric: RunMetric, readings: list[Reading], width: int) -> list[Text]:
    finite = [reading for reading in readings if math.isfinite(reading[1])]
    named = [("first", readings[0])]
    if finite:
        named += [
            (name, choose(finite, key=lambda each: each[1])) for name, choose in (("least", min), ("greatest", max))
        ]
    written = _LOOKS[metric].written
    items = [
        Text.assemble((f"{name} ", DIM), written(value), (f" at step {step:,}", DIM))
        for name, (step, value) in [*named, ("last", readings[-1])]
    ]
    return flow(items, width, "  ")


class MapPainter:
    """Draws a `LayerMap`, with shades for multiples of each layer's usual, or else for the figures themselves."""

    def __init__(self, layers: LayerMap, axis: StepAxis, relative: bool, log: bool) -> None:
        self._layers, self._axis, self._relative = layers, axis, relative
        self._scale = Scale(layers.low if log else 0.0, layers.high, log and layers.low > 0)
        self._shades: list[Cell] = list(zip(_SHADES[axis.terminal.ascii], _COLORS))
        self._places = axis.places(layers.steps)
        self._column = None if axis.cursor is None else axis.column_of(axis.cursor)

    def heading(self, width: int) -> list[Text]:
        layers = self._layers
        title = Text.assemble((TITLES[layers.metric], "bold"), (", sampled" if layers.sampled else "", DIM))
        if not layers.total:
            return flow([title, Text("no layer has a figure yet", DIM)], width)
        key = Text()
        if self._relative:
            for shade, end in zip(self._shades, (*map(figure, MULTIPLES), "")):
                key.append(*shade).append(f" {end} " if end else "", DIM)
            key.append(" × its usual", DIM)
        else:
            key = Text.assemble((f"{figure(self._scale.low)} ", DIM), *self._shades)
            key.append(f" {figure(self._scale.high)}{' log' if self._scale.log else ''}", DIM)
        return flow([title, key], width)

    def _multiple(self, row: LayerRow, place: int) -> float | None:
        value, usual = row.figures[place], self._layers.layers[row.members[place]].usual
        return None if value is None or usual is None else value / usual

    def _size(self, row: LayerRow, place: int) -> float:
        """What the shade stands for."""
        value, multiple = row.figures[place] or 0.0, self._multiple(row, place)
        return greatest(multiple if self._relative and multiple is not None else value)

    def _shade(self, size: float) -> Cell:
        if size in (0, math.inf):
            return ("✗", FAULT) if size else ("∅", DIM)
        return self._shades[
            bisect_left(MULTIPLES, size) if self._relative else min(4, int(5 * self._scale.share(size)))
        ]

    def _cells(self, row: LayerRow) -> list[Cell]:
        """A column with no sample takes the lower of its neighbours, as on a curve."""
        sizes = {place: self._size(row, place) for place, value in enumerate(row.figures) if value is not None}
        cells, count = [], len(row.figures)
        for places in self._places:
            own = [sizes[place] for place in places if place in sizes]
            if not own:
                before = [sizes[n] for n in range(places.start - BRIDGED_SAMPLES, places.start) if n in sizes]
                after = [sizes[n] for n in range(places.stop, places.stop + BRIDGED_SAMPLES) if n in sizes]
                around = before[-2:] if places.stop == count else before[-1:] + after[:1]
                own = [min(around)] if len(around) == 2 else []
            cells.append(self._shade(max(own)) if own else (" ", ""))
        return cells

    def _place_at_cursor(self, row: LayerRow) -> int | None:
        """The cursor's own step if it was sampled; else the peak of its column, or the nearest sample."""
        known, sampled = [place for place, value in enumerate(row.figures) if value is not None], self._layers.steps
        cursor = self._axis.last if self._axis.cursor is None else self._axis.cursor
        nearest = min(known, key=lambda place: abs(sampled[place] - cursor), default=None)
        if nearest is None or self._column is None or sampled[nearest] == cursor:
            return nearest
        in_column = [place for place in self._places[self._column] if row.figures[place] is not None]
        return max(in_column, key=lambda place: self._size(row, place), default=nearest)

    def row(self, row: LayerRow, label_style: str = "") -> Text:
        mark = {"open": "▾ ", "closed": "▸ ", "": "  "}[row.fold]
        label = Text.assemble((mark, DIM), (fit(row.path, self._axis.label_width - 3, tail=True).rstrip(), label_style))
        shown = Text()
        if (place := self._place_at_cursor(row)) is not None:
            value, step = row.figures[place] or 0.0, self._layers.steps[place]
            rough = self._layers.layers[row.members[place]].estimated or self._axis.cursor not in (None, step)
            shown = Text(
                f"{'≈' if rough else ''}{figure(value)}", FAULT if greatest(value) == math.inf else DIM if rough else ""
            )
        return self._axis.line(label, self._cells(row), shown, self._column)

    def readout(self, row: LayerRow, width: int) -> Text:
        if (place := self._place_at_cursor(row)) is None:
            return Text()
        layer, multiple = self._layers.layers[row.members[place]], self._multiple(row, place)
        start = Text(f"step {self._layers.steps[place]:,}: ", DIM)
        end = Text.assemble(
            "  ", (figure(row.figures[place]), "bold"), (" (estimated)" if layer.estimated else "", DIM)
        )
        if multiple is not None and math.isfinite(multiple):
            end.append(f", {figure(multiple, 2)}× its usual", SUSPECT if multiple > MULTIPLES[2] else "")
        name = fit(printable(layer.name), max(4, width - start.cell_len - end.cell_len), tail=True).rstrip()
        return Text.assemble(start, name, end)
