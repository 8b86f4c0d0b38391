"""Feature maps: half blocks in colour, or a ramp of glyphs where there is too little colour or no Unicode."""

import math
from collections.abc import Callable
from functools import cache

from rich.style import Style
from rich.text import Text

from tdebug.protocol.tensors import Picture, Tile
from tdebug.render import plots
from tdebug.render.tensors import index_text
from tdebug.render.text import DIM, FAULT, QUIET, SUSPECT, TerminalStyle, dimensions, figure, fit, flow, safe

LEVELS = 12
Color = tuple[int, int, int]
# From zero to the extreme, for positive and for negative values. Red is kept for NaN and Inf.
_SCALES: dict[bool, tuple[list[Color], list[Color]]] = {
    True: ([(24, 24, 28), (190, 110, 20), (255, 235, 150)], [(24, 24, 28), (30, 105, 200), (170, 230, 255)]),
    False: ([(244, 244, 240), (235, 150, 40), (110, 55, 0)], [(244, 244, 240), (80, 150, 225), (10, 45, 120)]),
}
_BROKEN: Color = (255, 0, 60)
_RAMPS = {False: (" ░▒▓█", " -=≡○"), True: (" .+*#", " ,-=O")}
Paint = Callable[[float, float | None], tuple[str, Style | str]]


@cache
def _color(level: int, dark: bool) -> Color:
    stops = _SCALES[dark][level < 0]
    stop, share = divmod(min(abs(level) / LEVELS * 2, 1.999), 1)
    red, green, blue = (round(a + (b - a) * share) for a, b in zip(stops[int(stop)], stops[int(stop) + 1]))
    return red, green, blue


@cache
def _style(upper: Color, lower: Color | None) -> Style:
    return Style(color="rgb({},{},{})".format(*upper), bgcolor=lower and "rgb({},{},{})".format(*lower))


def _range(picture: Picture) -> tuple[float, float]:
    """The value drawn as nothing, and the distance from it to the end of the scale."""
    low, high = picture.low, picture.high
    base = 0.0 if low <= 0 <= high or low == high else low if low > 0 else high
    return base, max(abs(high - base), abs(low - base)) or 1.0


def _painter(picture: Picture, terminal: TerminalStyle) -> Paint:
    base, reach = _range(picture)

    def color(value: float) -> Color:
        return _color(round((value - base) / reach * LEVELS), terminal.dark) if math.isfinite(value) else _BROKEN

    def paint(upper: float, lower: float | None) -> tuple[str, Style | str]:
        both = [upper] if lower is None else [upper, lower]
        # In colour, half a cell can be red: a letter there would hide a finite neighbour.
        if not (any if terminal.pixels else all)(map(math.isfinite, both)):
            return "N" if any(map(math.isnan, both)) else "I", _style((255,) * 3, _BROKEN) if terminal.pixels else FAULT
        if terminal.pixels:
            return "▀", _style(color(upper), None if lower is None else color(lower))
        share = max((value - base for value in both), key=abs) / reach
        level = min(4, math.ceil(abs(share) * 4 - 0.2))
        return _RAMPS[terminal.ascii][share < 0][level], QUIET if share < 0 else SUSPECT

    return paint


def _enlarged(tile: Tile, size: tuple[int, int]) -> list[list[float]]:
    rows, (width, height) = tile.rows, size
    return [[rows[y * len(rows) // height][x * len(rows[0]) // width] for x in range(width)] for y in range(height)]


def _cells(tile: Tile, picture: Picture, paint: Paint, cursor: tuple[int, int] | None) -> list[Text]:
    pixels, (width, height) = _enlarged(tile, picture.size), picture.size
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
    planes = [_enlarged(tile, picture.size) for tile in picture.tiles]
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
    text = str(tile.channel)
    if tile.dead:
        text += " dead" if width >= len(f"{text} dead") else "∅"
    return Text.assemble(
        (text, ("reverse " if chosen else "") + (SUSPECT if tile.dead else DIM)), fit("", width - len(text))
    )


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
    paint, width = _painter(picture, terminal), max(picture.size[0], 4)
    lines: list[Text] = []
    for start in range(0, len(picture.tiles), picture.across):
        tiles = picture.tiles[start : start + picture.across]
        if len(picture.tiles) > 1 or picture.pages > 1:
            lines.append(Text(" ").join(_caption(tile, width, start + n == chosen) for n, tile in enumerate(tiles)))
        if picture.style == "line":
            lines += _signal(tiles[0], picture, terminal)
        else:
            gap = Text(" " * (1 + width - picture.size[0]))
            lines += [gap.join(parts) for parts in zip(*(_cells(tile, picture, paint, cursor) for tile in tiles))]
    return lines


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
    if picture.style == "heat":
        paint, steps = _painter(picture, terminal), max(5, min(21, width - 22))
        scale = Text(figure(picture.low) + " ")
        for step in range(steps):
            value = picture.low * (1 - step / (steps - 1)) + picture.high * (step / (steps - 1))
            scale.append(*paint(min(picture.high, max(picture.low, value)), min(picture.high, max(picture.low, value))))
        items.append(scale.append(" " + figure(picture.high)))
    elif picture.style == "rgb":
        items.append(Text(f"{figure(picture.low)} to {figure(picture.high)}", DIM))
    if any(not math.isfinite(value) for tile in picture.tiles for row in tile.rows for value in row):
        key = "red: NaN (N) or Inf (I)" if terminal.pixels else "N is NaN, I is Inf"
        items.append(Text(key if picture.style == "heat" else "NaN or Inf marked", FAULT))
    if picture.reduced:
        block = picture.block[1] if picture.style == "line" else dimensions(picture.block)
        items.append(Text(f"{'mean' if picture.style == 'rgb' else 'extreme'} of each {block}", DIM))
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
