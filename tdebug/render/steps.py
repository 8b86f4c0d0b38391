"""The axis of steps that the timeline's curves and map share, and the curves."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rich.text import Text

from tdebug.protocol.timeline import Reading
from tdebug.render.text import ACCENT, DIM, FAULT, SUSPECT, TerminalStyle, fit

FIGURE_WIDTH = 11  # Of the column at the right, which has the figures at the cursor.
_EIGHTHS = " ▁▂▃▄▅▆▇█"
Cell = tuple[str, str]  # A glyph and its style.


@dataclass(frozen=True)
class StepAxis:
    """Each line is a label, a cell for each column of steps, and a figure."""

    first: int
    last: int
    label_width: int
    columns: int
    terminal: TerminalStyle
    cursor: int | None = None

    def steps_in(self, column: int) -> range:
        """With fewer steps than columns, neighbouring columns have the same step."""
        count = self.last - self.first + 1
        start = self.first + column * count // self.columns
        return range(start, max(start + 1, self.first + (column + 1) * count // self.columns))

    def column_of(self, step: int) -> int:
        columns = [column for column in range(self.columns) if step in self.steps_in(column)]
        return columns[len(columns) // 2] if columns else self.columns - 1

    def places(self, steps: Sequence[int]) -> list[range]:
        """For each column, the places in `steps` of those that fall in it."""
        spans = map(self.steps_in, range(self.columns))
        return [range(bisect_left(steps, span.start), bisect_left(steps, span.stop)) for span in spans]

    def line(self, label: Text, cells: list[Cell], figure: Text | None, cursor_column: int | None) -> Text:
        line = Text.assemble(label, " " * (self.label_width - label.cell_len))
        start = len(line)
        if cursor_column is not None:
            glyph, style = cells[cursor_column]
            shade = f" on color({240 if self.terminal.dark else 251})" if self.terminal.pixels else ""
            marked = ("│", DIM) if glyph == " " else (glyph, style + shade)
            cells = [*cells[:cursor_column], marked, *cells[cursor_column + 1 :]]
        line.append("".join(glyph for glyph, _ in cells))
        begun = 0
        for column in range(1, len(cells) + 1):  # One span for each run of a style: a span a cell is slow to draw.
            if column == len(cells) or cells[column][1] != cells[begun][1]:
                line.stylize(cells[begun][1], start + begun, start + column)
                begun = column
        return Text.assemble(line, " " * (FIGURE_WIDTH - figure.cell_len), figure) if figure else line

    def ruler(self) -> Text:
        left, right = f"{self.first:,}", f"{self.last:,}"
        line = Text(fit("step", self.label_width) + left + right.rjust(self.columns - len(left)), DIM)
        if self.cursor is None:
            return line
        start, end = self.label_width, self.label_width + self.columns
        at, number = start + self.column_of(self.cursor), f"{self.cursor:,}"
        begin, mark = (at, f"↑ {number}") if at + len(number) + 2 <= end else (at - len(number) - 1, f"{number} ↑")
        before = line[:begin] if begin > start + len(left) else Text(line.plain[:start].ljust(begin), DIM)
        after = line[begin + len(mark) :] if begin + len(mark) < end - len(right) else Text()
        return Text.assemble(before, (mark, "bold"), after)


def greatest(figure: float) -> float:
    """A key by which a NaN stands out most."""
    return math.inf if math.isnan(figure) else figure


def peaks(readings: list[Reading], axis: StepAxis) -> list[Reading | None]:
    """Each column's highest reading, so that no spike hides. A column that has none is None."""
    return [
        max((readings[place] for place in places), key=lambda reading: greatest(reading[1]), default=None)
        for places in axis.places([step for step, _ in readings])
    ]


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool

    @classmethod
    def of(cls, figures: Sequence[float], log: bool, from_zero: bool = False) -> "Scale":
        """It is linear if a figure is negative. A few figures that would flatten all the others are left above it."""
        finite = sorted(filter(math.isfinite, figures)) or [0.0]
        if log and finite[0] >= 0 and finite[-1] > 0:
            whole = cls(min(figure for figure in finite if figure > 0), finite[-1], True)
        else:
            whole = cls(min(0.0, finite[0]) if from_zero else finite[0], finite[-1], False)
        reach = 3 * whole.share(finite[-1 - len(finite) // 20])
        return replace(whole, high=max(each for each in finite if whole.share(each) <= reach)) if reach else whole

    def share(self, figure: float) -> float:
        """From 0 to 1, or more for a figure that is above the scale."""
        if figure < self.low or self.low == self.high:
            return 0.5 if figure == self.low != 0 else 0.0
        if self.log:
            return (math.log(figure) - math.log(self.low)) / ((math.log(self.high) - math.log(self.low)) or 1)
        return (figure / 2 - self.low / 2) / ((self.high / 2 - self.low / 2) or 1)  # Halved, so it cannot overflow.


def bridged(columns: list[Reading | None], readings: list[Reading], axis: StepAxis) -> list[float | None]:
    """An empty column between two readings takes the lower of them, so a spike is never drawn wider than it is."""
    steps = [step for step, _ in readings]
    figures: list[float | None] = []
    for column, reading in enumerate(columns):
        if reading is not None:
            figures.append(reading[1])
        elif 0 < (after := bisect_left(steps, axis.steps_in(column).start)) < len(steps):
            figures.append(min(readings[after - 1][1], readings[after][1], key=greatest))
        else:
            figures.append(None)
    return figures


def bars(figures: list[float | None], scale: Scale, height: int, style: str = ACCENT) -> list[list[Cell]]:
    """Rows of cells, from the top. The lowest figure still shows, and the highest leaves a gap to the curve above."""
    rows: list[list[Cell]] = [[] for _ in range(height)]
    for figure in figures:
        if figure is None or not math.isfinite(figure):
            cells = [(" ", style) if figure is None else ("✗", FAULT)] * height
        elif figure > scale.high:
            cells = [("▲", SUSPECT), *[("█", SUSPECT)] * (height - 1)]
        else:
            size = 1 + round(scale.share(figure) * (8 * height - 3))
            cells = [(_EIGHTHS[max(0, min(8, size - 8 * level))], style) for level in reversed(range(height))]
        for row, cell in zip(rows, cells):
            row.append(cell)
    return rows
