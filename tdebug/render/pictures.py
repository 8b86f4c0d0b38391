"""Feature maps: half blocks in colour, or a ramp of glyphs where there is too little colour or no Unicode."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

from rich.cells import cell_len
from rich.style import Style
from rich.text import Text

from tdebug.protocol.tensors import Picture, Tile, tile_footprint
from tdebug.render import plots
from tdebug.render.tensors import index_text
from tdebug.render.text import (
    DIM,
    FAULT,
    GRADIENT,
    QUIET,
    SUSPECT,
    TerminalStyle,
    dimensions,
    figure,
    fit,
    flow,
    plain_label,
    safe,
)

LEVELS = 12
T = TypeVar("T")
Color = tuple[int, int, int]
# From zero to the extreme, for positive and for negative values. Red is kept for NaN and Inf.
_SCALES: dict[bool, tuple[list[Color], list[Color]]] = {
    True: ([(24, 24, 28), (190, 110, 20), (255, 235, 150)], [(24, 24, 28), (30, 105, 200), (170, 230, 255)]),
    False: ([(244, 244, 240), (235, 150, 40), (110, 55, 0)], [(244, 244, 240), (80, 150, 225), (10, 45, 120)]),
}
_BROKEN: Color = (255, 0, 60)
_SPIKE: Color = (255, 90, 255)
_HIDDEN: dict[bool, Color] = {True: (66, 70, 78), False: (190, 194, 200)}
HIDDEN, SPIKED = "/", "!"
_RAMPS = {False: (" ░▒▓█", " -=≡○"), True: (" .+*#", " ,-=O")}
Pixel = float | str  # A value, or one of those two marks.
Paint = Callable[[Pixel, Pixel | None], tuple[str, Style | str]]


@cache
def _color(level: int, dark: bool) -> Color:
    stops = _SCALES[dark][level < 0]
    stop, share = divmod(min(abs(level) / LEVELS * 2, 1.999), 1)
    red, green, blue = (round(a + (b - a) * share) for a, b in zip(stops[int(stop)], stops[int(stop) + 1]))
    return red, green, blue


@cache
def _style(upper: Color, lower: Color | None) -> Style:
    return Style(color="rgb({},{},{})".format(*upper), bgcolor=lower and "rgb({},{},{})".format(*lower))


def _range(low: float, high: float) -> tuple[float, float]:
    """The value drawn as nothing, and the distance from it to the end of the scale."""
    base = 0.0 if low <= 0 <= high or low == high else low if low > 0 else high
    return base, max(abs(high - base), abs(low - base)) or 1.0


def _painter(low: float, high: float, terminal: TerminalStyle) -> Paint:
    base, reach = _range(low, high)

    def color(value: Pixel) -> Color:
        if isinstance(value, str):
            return _SPIKE if value == SPIKED else _HIDDEN[terminal.dark]
        return _color(round((value - base) / reach * LEVELS), terminal.dark) if math.isfinite(value) else _BROKEN

    def paint(upper: Pixel, lower: Pixel | None) -> tuple[str, Style | str]:
        both = [upper] if lower is None else [upper, lower]
        numbers = [value for value in both if not isinstance(value, str)]
        broken = [value for value in numbers if not math.isfinite(value)]
        # In colour, half a cell can be red: a letter there would hide a finite neighbour.
        if broken and (len(broken) == len(both) or not terminal.pixels):
            style = _style((255,) * 3, _BROKEN) if terminal.pixels else FAULT
            return "N" if any(map(math.isnan, broken)) else "I", style
        if terminal.pixels:
            return "▀", _style(color(upper), None if lower is None else color(lower))
        if SPIKED in both or not numbers:
            return (SPIKED, f"bold {GRADIENT}") if SPIKED in both else (HIDDEN, DIM)
        share = max((value - base for value in numbers), key=abs) / reach
        level = min(4, math.ceil(abs(share) * 4 - 0.2))
        return _RAMPS[terminal.ascii][share < 0][level], QUIET if share < 0 else SUSPECT

    return paint


def _own_painter(tile: Tile, terminal: TerminalStyle) -> Paint:
    spikes = set(tile.spikes)
    pixels = ((value, (y, x)) for y, row in enumerate(tile.rows) for x, value in enumerate(row))
    finite = [value for value, place in pixels if math.isfinite(value) and place not in spikes]
    return _painter(min(finite, default=0), max(finite, default=0), terminal)


def _enlarged(rows: Sequence[Sequence[T]], size: tuple[int, int]) -> list[list[T]]:
    width, height = size
    return [[rows[y * len(rows) // height][x * len(rows[0]) // width] for x in range(width)] for y in range(height)]


def _marked(tile: Tile) -> list[list[Pixel]]:
    marks = dict.fromkeys(tile.hidden, HIDDEN) | dict.fromkeys(tile.spikes, SPIKED)
    return [
        [marks.get((y, x), value) if math.isfinite(value) else value for x, value in enumerate(row)]
        for y, row in enumerate(tile.rows)
    ]


def _cells(tile: Tile, picture: Picture, paint: Paint, cursor: tuple[int, int] | None) -> list[Text]:
    pixels, (width, height) = _enlarged(_marked(tile), picture.size), picture.size
    marked = None
    if cursor is not None:  # The middle of the element's block.
        marked = (
            int((cursor[0] + 0.5) * height / len(tile.rows)) // 2,
            int((cursor[1] + 0.5) * width / len(tile.rows[0])),
        )
    lines = []
    for y in range(0, height, 2):
        line = Text()
        for x in range(width):
            glyph, style = paint(pixels[y][x], pixels[y + 1][x] if y + 1 < height else None)
            line.append(*(("X", "bold reverse") if marked == (y // 2, x) else (glyph, style)))
        lines.append(line)
    return lines


def _photograph(picture: Picture, terminal: TerminalStyle) -> list[Text]:
    planes = [_enlarged(tile.rows, picture.size) for tile in picture.tiles]
    low, high = (0.0, 1.0) if picture.low >= 0 and 0.5 < picture.high <= 1 else (picture.low, picture.high)

    def color(y: int, x: int) -> Color:
        values = [plane[y][x] for plane in planes]
        if not all(map(math.isfinite, values)):
            return _BROKEN
        red, green, blue = (round((value - low) / ((high - low) or 1) * 31) * 255 // 31 for value in values)
        return red, green, blue

    lines, (width, height) = [], picture.size
    for y in range(0, height, 2):
        line = Text()
        for x in range(width):
            upper, lower = color(y, x), color(y + 1, x) if y + 1 < height else None
            if _BROKEN in (upper, lower):
                line.append("N", FAULT)
            elif terminal.pixels:
                line.append("▀", _style(upper, lower))
            else:
                line.append(_RAMPS[terminal.ascii][0][sum(upper) * 5 // 766])
        lines.append(line)
    return lines


def _caption(tile: Tile, width: int, chosen: bool) -> Text:
    text = fit(f"{tile.channel} {tile.label}".strip(), width).rstrip() if tile.label else str(tile.channel)
    if tile.dead:
        text += " dead" if width >= len(f"{text} dead") else "∅"
    return Text.assemble(
        (text, ("reverse " if chosen else "") + (SUSPECT if tile.dead else DIM)), fit("", width - cell_len(text))
    )


def _ends(tile: Tile, width: int) -> Text:
    """As many digits as fit."""
    low, high = tile.ends or (math.nan, math.nan)
    choices = [*(f"{figure(low, n)}…{figure(high, n)}" for n in (2, 1)), f"±{figure(max(-low, high), 1)}", ""]
    return Text(next(text for text in choices if len(text) <= width).ljust(width), DIM)


def _with_ticks(lines: list[Text], picture: Picture) -> list[Text]:
    rows, (width, height), (left, below) = picture.tiles[0].rows, picture.size, picture.margin
    last = -1
    for number, line in enumerate(lines):
        row = 2 * number * len(rows) // height
        name = plain_label(picture.row_labels[row]) if picture.row_labels else str(row * picture.block[0])
        is_due = row != last and (picture.row_labels or height > 2 * len(rows) or number % 2 == 0)
        name = fit(name, left - 1).rstrip() if is_due else ""
        lines[number] = Text.assemble(
            " " * (left - 1 - cell_len(name)), (name, "" if picture.row_labels else DIM), " ", line
        )
        last = row
    count, step = len(rows[0]), width // len(rows[0])
    names = [plain_label(name) for name in picture.column_labels]
    if names and below > 1 and step <= max(map(cell_len, names)):  # They are written downwards.
        letters = ([fit(name[n : n + 1], step) for name in names] for n in range(below))
        return lines + [Text(" " * left + "".join(row)) for row in letters]
    ticks = ""
    for column in range(count):
        name = fit(names[column], max(1, step - 1)).rstrip() if names else str(column * picture.block[1])
        start = column * step
        if (not ticks or cell_len(ticks) + (0 if names else 1) < start) and start + cell_len(name) <= width + 1:
            ticks += " " * (start - cell_len(ticks)) + name
    return [*lines, Text(" " * left + ticks, "" if names else DIM)]


def _signal(tile: Tile, picture: Picture, terminal: TerminalStyle) -> list[Text]:
    lows, highs = tile.rows
    values = [value for pair in zip(lows, highs) for value in pair] if picture.reduced else highs
    last = picture.shape[picture.axes.column or 0] - 1
    height = min(16, picture.size[1] // 2)
    return plots.line(values, picture.size[0], height, terminal, False, ("0", str(last)), (picture.low, picture.high))


def draw(
    picture: Picture, terminal: TerminalStyle, chosen: int | None = None, cursor: tuple[int, int] | None = None
) -> list[Text]:
    """`chosen` is a position among the tiles; `cursor` a row and column of a lone tile's pixels."""
    if picture.style == "rgb":
        return _photograph(picture, terminal)
    paint = _painter(picture.low, picture.high, terminal)
    width = tile_footprint(picture.size, picture.own_scales)[0] - 1
    lines: list[Text] = []
    for start in range(0, len(picture.tiles), picture.across):
        tiles = picture.tiles[start : start + picture.across]
        if len(picture.tiles) > 1 or picture.pages > 1:
            lines.append(Text(" ").join(_caption(tile, width, start + n == chosen) for n, tile in enumerate(tiles)))
        if picture.style == "line":
            lines += _signal(tiles[0], picture, terminal)
        else:
            gap = Text(" " * (1 + width - picture.size[0]))
            paints = [_own_painter(tile, terminal) if picture.own_scales else paint for tile in tiles]
            drawn = (_cells(tile, picture, own, cursor) for tile, own in zip(tiles, paints))
            lines += [gap.join(parts) for parts in zip(*drawn)]
            lines += [Text(" ").join(_ends(tile, width) for tile in tiles)] * picture.own_scales
    return _with_ticks(lines, picture) if picture.margin[0] else lines


def highlight(share: float, terminal: TerminalStyle) -> Style | str:
    """The style of a word whose score is this share of the greatest, from -1 to 1."""
    if not terminal.pixels or not math.isfinite(share):
        return "reverse" if abs(share) > 0.6 else "underline" if abs(share) > 0.25 else ""
    paper = _color(round(share * LEVELS), terminal.dark)
    return _style((0, 0, 0) if sum(paper) > 380 else (235, 235, 235), paper)


def strips(rows: list[list[float]], width: int, terminal: TerminalStyle) -> tuple[list[Text], list[Text]]:
    """A line for each vector, on one scale, and the legend."""
    block = math.ceil(len(rows[0]) / width)
    rows = [
        [max(row[at : at + block], key=lambda v: abs(v) if v == v else math.inf) for at in range(0, len(row), block)]
        for row in rows
    ]
    finite = [value for row in rows for value in row if math.isfinite(value)] or [0]
    paint, zoom = _painter(min(finite), max(finite), terminal), max(1, min(4, width // len(rows[0])))
    lines = [Text.assemble(*(paint(value, value) for value in row for _ in range(zoom))) for row in rows]
    note = Text(f"extreme of each {block}" if block > 1 else "", DIM)
    return lines, flow([_scale(min(finite), max(finite), terminal, width), note], width, "  ")


def overlay(picture: Picture, heat: list[list[float]], terminal: TerminalStyle, width: int) -> list[Text]:
    """Heat over a picture in grey. Without colour, the two are side by side."""
    peak = max(value for row in heat for value in row)
    scale = flow([_scale(0, peak, terminal, width)], width)
    if not terminal.pixels:
        cells = _cells(Tile(None, heat), picture, _painter(0, peak, terminal), None)
        return side_by_side([_photograph(picture, terminal), cells], picture.size[0]) + scale
    grey, hot = _enlarged(picture.tiles[0].rows, picture.size), _enlarged(heat, picture.size)

    def color(y: int, x: int) -> Color:
        share = hot[y][x] / (peak or 1)
        light = (grey[y][x] - picture.low) / ((picture.high - picture.low) or 1)
        if not math.isfinite(share + light):
            return _BROKEN
        warm, weight = _color(round((0.4 + 0.6 * share) * LEVELS), True), round(min(0.85, share * 1.2), 1)
        red, green, blue = (round(round(light * 15) * 10 * (1 - weight) + part * weight) for part in warm)
        return red, green, blue

    columns, rows = picture.size
    pairs = (
        [(color(y, x), color(y + 1, x) if y + 1 < rows else None) for x in range(columns)] for y in range(0, rows, 2)
    )
    return [Text.assemble(*(("▀", _style(*pair)) for pair in row)) for row in pairs] + scale


def _scale(low: float, high: float, terminal: TerminalStyle, width: int) -> Text:
    paint, steps = _painter(low, high, terminal), max(5, min(21, width - 22))
    values = (min(high, max(low, low * (1 - n / (steps - 1)) + high * (n / (steps - 1)))) for n in range(steps))
    return Text.assemble(figure(low) + " ", *(paint(value, value) for value in values), " " + figure(high))


def heading(name: str, picture: Picture, width: int, stepped: int | None = None) -> list[Text]:
    axes, index = picture.axes, list(picture.index)
    alone = len(picture.tiles) == 1 and picture.pages == 1
    if alone and axes.tile is not None:
        index[axes.tile] = picture.order[0]
    title = Text.assemble(
        (name, "bold"), index_text(index, (None if alone else axes.tile, axes.row, axes.column), stepped)
    )
    roles = {"tiles": None if alone else axes.tile, "down": axes.row, "across": axes.column}
    sizes = ", ".join(f"{picture.shape[axis]} {role}" for role, axis in roles.items() if axis is not None)
    items = [title, Text("as RGB" if picture.style == "rgb" else sizes, DIM)]
    if picture.pages > 1:
        items.append(Text(f"page {picture.page + 1}/{picture.pages}", DIM))
    if picture.dead or (alone and picture.tiles[0].dead):
        items.append(Text(f"{picture.dead} dead" if picture.dead else "all zero", SUSPECT))
    return flow(items, width)


def legend(picture: Picture, terminal: TerminalStyle, width: int) -> list[Text]:
    items = []
    if picture.own_scales:
        items.append(Text("each on its own scale", DIM))
    elif picture.style == "heat":
        items.append(_scale(picture.low, picture.high, terminal, width))
    elif picture.style == "rgb":
        items.append(Text(f"{figure(picture.low)} to {figure(picture.high)}", DIM))
    if any(not math.isfinite(value) for tile in picture.tiles for row in tile.rows for value in row):
        key = "red: NaN (N) or Inf (I)" if terminal.pixels else "N is NaN, I is Inf"
        items.append(Text(key if picture.style == "heat" else "NaN or Inf marked", FAULT))
    for mark, name in ((HIDDEN, "masked"), (SPIKED, "spike")):
        if any(tile.hidden if mark == HIDDEN else tile.spikes for tile in picture.tiles):
            items.append(Text.assemble(_painter(0, 1, terminal)(mark, mark), (f" {name}", DIM)))
    if picture.reduced:
        block = picture.block[1] if picture.style == "line" else dimensions(picture.block)
        items.append(
            Text(f"{'mean' if picture.style == 'rgb' or picture.own_scales else 'extreme'} of each {block}", DIM)
        )
    return flow(items, width)


def side_by_side(columns: list[list[Text]], width: int) -> list[Text]:
    """Each column is given `width` cells."""
    lines = []
    for row in range(max(map(len, columns))):
        parts = [safe(column[row]).copy() if row < len(column) else Text() for column in columns]
        for part in parts:
            part.truncate(width, pad=True)
        lines.append(Text("  ").join(parts))
    return lines
