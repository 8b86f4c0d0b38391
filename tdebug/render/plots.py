"""The only user of plotext, which aborts the process on a NaN: nothing reaches it but numbers from 0 to 1."""

import math
import threading
from collections.abc import Sequence
from functools import lru_cache

from rich.text import Text

from tdebug.render.text import ACCENT, DIM, FAULT, TerminalStyle, figure

_one_figure = threading.Lock()
MARGIN = 10


@lru_cache(64)
def _canvas(xs: tuple[float, ...], ys: tuple[float, ...], width: int, height: int, marker: str) -> tuple[str, ...]:
    """Bars if the marker is "bar"; otherwise a line."""
    import plotext  # It takes a third of a second.

    with _one_figure:
        plotext.terminal.limit(False, False)
        plot = plotext.figure
        plot.clear()
        plot.theme("colorless")
        plot.plot_size(width, height)
        plot.axes(False)
        for axis in "xy":
            plot.ruler(axis).frequency(0)
            plot.ruler(axis).lim(0, 1)
        if xs and marker == "bar":
            plot.draw(plot.signal(list(xs), list(ys), marker="█").fillx())
        elif xs:
            plot.draw(plot.signal(list(xs), list(ys), marker=marker).lines())
        rows = Text.from_ansi(plot.build().string()).plain.split("\n")
    return tuple(row.ljust(width)[:width] for row in (rows + [""] * height)[:height])


def _framed(rows: Sequence[str], top: str, bottom: str, left: str, right: str, middle: str = "") -> list[Text]:
    labels = [top, *[""] * (len(rows) - 2), bottom]
    lines = [Text.assemble((f"{label:>{MARGIN - 1}}│", DIM), (row, ACCENT)) for label, row in zip(labels, rows)]
    room = len(rows[0]) - len(left) - len(right)
    between = middle.center(room) if len(middle) + 2 <= room else " " * max(room, 1)
    return [*lines, Text(" " * MARGIN + left + between + right, DIM)]


def _label(number: float) -> str:
    return figure(number) if len(figure(number)) < MARGIN else figure(number, 2)


def bars(counts: Sequence[int], low: float, high: float, height: int, log: bool) -> list[Text]:
    """One column for each count. A count that is not zero always shows."""
    sizes, height = [math.log1p(count) if log else count for count in counts], max(2, height - 1)
    cells = {column: height * size / max(sizes) for column, size in enumerate(sizes) if size}
    xs = tuple(column / max(1, len(counts) - 1) for column in cells)
    ys = tuple((max(1, round(size)) - 1) / (height - 1) for size in cells.values())
    rows = list(_canvas(xs, ys, len(counts), height, "bar"))
    slight = {column: "▁▂▃▄▅▆▇█"[int(size * 8)] for column, size in cells.items() if size < 1}
    rows[-1] = "".join(slight.get(column, cell) for column, cell in enumerate(rows[-1]))
    return _framed(
        rows, figure(max(counts)), "log" if log else "0", figure(low), figure(high), figure(low / 2 + high / 2)
    )


def line(
    values: Sequence[float],
    width: int,
    height: int,
    terminal: TerminalStyle,
    log: bool,
    ends: tuple[str, str],
    limits: tuple[float, float] | None = None,
) -> list[Text]:
    """A NaN or Inf is marked along the top; on a log scale, so is a zero along the bottom."""
    width, height = max(4, width - MARGIN), max(2, height - 1)
    xs = [number / max(1, len(values) - 1) for number in range(len(values))]
    drawn = [(x, y) for x, y in zip(xs, values) if math.isfinite(y) and (y > 0 or not log)]
    low, high = limits or (min((y for _, y in drawn), default=0.0), max((y for _, y in drawn), default=0.0))
    scale = math.log10 if log else lambda y: y / 2  # Halved, so that a difference cannot overflow.
    span = scale(high) - scale(low) if drawn else 0
    ys = tuple(min(1.0, max(0.0, (scale(y) - scale(low)) / span)) if span else 0.5 for _, y in drawn)
    rows = _canvas(tuple(x for x, _ in drawn), ys, width, height, "*" if terminal.ascii else "braille")
    top, bottom = (_label(high), _label(low)) if drawn else ("", "")
    lines = _framed(rows, top, bottom, *ends)
    for x, y in zip(xs, values):
        if not math.isfinite(y) or (log and y <= 0):
            row, column = height - 1 if math.isfinite(y) else 0, MARGIN + round(x * (width - 1))
            lines[row] = lines[row][:column] + (Text("∅", DIM) if row else Text("✗", FAULT)) + lines[row][column + 1 :]
    return lines
