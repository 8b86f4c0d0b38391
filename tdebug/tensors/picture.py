"""A tensor reduced to the pixels that a pane can show. A character cell is one pixel wide and two high.

A plane shrinks by whole blocks and grows by whole multiples, so each element belongs to exactly one pixel.
All arithmetic is on the host: a device may be full, or have no float64.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import ReadPicture
from tdebug.protocol.tensors import Axes, Picture, Tile, tile_footprint
from tdebug.tensors.layout import CHUNK, TRANSFER_CHUNK, as_real, chunks
from tdebug.tensors.window import clamp_index, plane

SMALL_PLANE = 32  # Planes with no longer side are put on more pages, and not shrunk.
SHRUNKEN_TILE = 10  # The side that a larger plane may be shrunk to, so that more fit on a page.
AVERAGED_TILES = (12, 14, 16)  # Of these sides, the one that fills most of the page.
LABEL_WIDTH, LABEL_HEIGHT = 10, 5
NAMED_BLOCK = 8  # A column that stands for more is not named after its first.
SPIKE = 10  # How many times beyond the extremes of all but a few other blocks.
SMALLEST_TILE = 6
ZOOM_LIMIT = 8
LINE_HEIGHT = 8
SIDE_LIMIT = 1000


class _Room(NamedTuple):
    width: int
    height: int  # In half cells.
    pixel_height: int  # 2 where the terminal cannot show two pixels in a cell.
    own_scales: bool = False


class _Scale(NamedTuple):
    block: tuple[int, int]
    size: tuple[int, int]


def default_axes(shape: tuple[int, ...], hint: str) -> Axes:
    rank = len(shape)
    while rank > 1 and shape[rank - 1] == 1:
        rank -= 1
    if rank == 0:
        raise Refusal("a single number has no picture")
    if rank == 1 or math.prod(shape[: rank - 1]) == 1:
        return Axes(None, None, rank - 1)
    if rank == 2:
        return Axes(None, 0, 1)
    if hint == "image" and shape[rank - 1] == 3 and shape[rank - 3] > 4:
        return Axes(rank - 1, rank - 3, rank - 2)
    if rank == 3 and hint in ("signal", "kernel"):
        return Axes(0 if hint == "kernel" else 1, None, 2)
    if rank == 3:
        return Axes(None, 1, 2)
    return Axes(0 if hint == "kernel" else 1 if rank > 4 else rank - 3, rank - 2, rank - 1)


def _axes_by_role(shape: tuple[int, ...], roles: Sequence[str]) -> Axes | None:
    """Heads or an image's channels are tiles, and the batch is never drawn. None if the roles do not settle it."""
    drawn = {axis: role for axis, role in enumerate(roles) if role != "batch" and shape[axis] > 1}
    heads, positions, channels = ([a for a in drawn if drawn[a] == role] for role in ("head", "position", "channel"))
    if list(drawn) == [*heads, 3] == [1, 3]:  # One query: a row for each head.
        return Axes(None, 1, 3)
    if len(drawn) != len(heads + positions + channels):
        return None
    if len(positions) == 2 and len(heads + channels) == 1:
        # With no convolution to say otherwise, a picture's width may have been taken for its channels.
        first, second, last = (math.log(shape[axis]) for axis in drawn)
        is_doubtful = channels > positions and abs(second - last) < abs(first - second)
        return None if is_doubtful else Axes(*heads, *channels, *positions)
    if len(positions) == len(channels) == 1 and (len(heads) == 1 or (not heads and positions < channels)):
        return Axes(heads[0] if heads else None, *positions, *channels)
    return None


def picture(
    tensor: Tensor,
    hint: str,
    request: ReadPicture,
    roles: Sequence[str] = (),
    namer: Callable[[int | None, list[int]], Callable[[int], str] | None] = lambda axis, index: None,
    hidden: Tensor | None = None,
) -> Picture:
    """`namer` gives the names along an axis, if it has any. `hidden` marks the elements that a mask hides."""
    shape = tuple(tensor.shape)
    index = clamp_index(request.index, tensor)
    axes = request.axes or _axes_by_role(shape, roles if len(roles) == len(shape) else ()) or default_axes(shape, hint)
    stack = plane(tensor, index, [axes.tile, axes.row, axes.column])
    channels, rows, columns = stack.shape
    width, lines = (max(2, min(side, SIDE_LIMIT)) for side in (request.width, request.height))
    room = _Room(width, 2 * lines, 1 if request.half_blocks else 2)
    result = Picture(style="heat", axes=axes, index=index, shape=shape, tiles=[], across=1, size=(0, 0), low=0, high=0)
    alone = request.channel is not None or channels == 1
    names = [namer(axis, index) for axis in (axes.tile, axes.row, axes.column)]
    if alone and request.ticks and axes.row is not None:
        result.margin, room = _with_margin(rows, columns, room, bool(names[1]), bool(names[2]))
    if hint == "image" and request.rgb and not alone and channels == 3 and min(rows, columns) >= 4:
        result.style, result.order = "rgb", [0, 1, 2]
        result.block, result.size = _fit(rows, columns, room)
    elif axes.row is None:
        result.style, result.block = "line", (1, math.ceil(columns / width))
        result.size = width, room.height if alone else LINE_HEIGHT
    else:
        result.own_scales = not (alone or request.shared)
        room = room._replace(own_scales=result.own_scales)
        result.block, result.size = _fit(rows, columns, room) if alone else _fit_tiles(stack, room)
    if alone:
        result.order = [max(0, min(request.channel or 0, channels - 1))]
    elif result.style != "rgb":
        _paginate(result, stack, request, room)
    tiles = {
        channel: _tile(values, None if axes.tile is None else channel, result)
        for channel, values in _fetch(stack, result.order)
    }
    result.tiles = [tiles[channel] for channel in result.order]
    if hidden is not None and result.style == "heat":
        planes = plane(hidden, index, [axes.tile, axes.row, axes.column])
        for tile, channel in zip(result.tiles, result.order):
            tile.hidden = _wholly_hidden(planes[channel], result.block)
    for tile in result.tiles:
        tile.label = names[0](tile.channel or 0) if names[0] else ""
    if alone:
        result.row_labels = list(map(names[1], range(0, rows, result.block[0]))) if names[1] else []
        if names[2] and result.block[1] <= NAMED_BLOCK:
            result.column_labels = list(map(names[2], range(0, columns, result.block[1])))
    finite = [value for tile in result.tiles for row in tile.rows for value in row if math.isfinite(value)]
    result.low, result.high = min(finite, default=0.0), max(finite, default=0.0)
    result.reduced = result.block != (1, 1)
    return result


def _with_margin(
    rows: int, columns: int, room: _Room, named_rows: bool, named_columns: bool
) -> tuple[tuple[int, int], _Room]:
    """The cells to the left of a lone tile and the lines below it, for ticks or names; and the room that is left."""
    left, lines = LABEL_WIDTH if named_rows else len(str(rows - 1)), room.height // 2
    step = _fit(rows, columns, _Room(max(1, room.width - left - 1), max(2, room.height - 2), 2)).size[0] // columns
    below = min(LABEL_HEIGHT, lines // 3) if named_columns and step <= LABEL_HEIGHT else 1
    if named_rows and lines - rows >= 2:
        below = min(below, lines - rows)
    margin = (left + 1, below) if room.width > 3 * left and lines > 3 else (0, 0)
    tall = 2 if named_rows and rows <= lines - below else room.pixel_height  # A name needs a line of its own.
    return margin, _Room(room.width - margin[0], 2 * (lines - margin[1]), tall)


def _wholly_hidden(hidden: Tensor, block: tuple[int, int]) -> list[tuple[int, int]]:
    seen = functional.max_pool2d((~hidden)[None].float(), _kernel(hidden, block), ceil_mode=True)
    return [(y, x) for y, x in (seen[0] == 0).nonzero().tolist()]


def _fit(rows: int, columns: int, room: _Room) -> _Scale:
    """A roughly square plane is scaled alike along both axes, so that a diagonal stays a diagonal."""
    square = 0.5 < rows / columns < 2
    down, across = math.ceil(rows / (room.height // room.pixel_height)), math.ceil(columns / room.width)
    block = (max(down, across), max(down, across)) if square else (down, across)
    rows, columns = math.ceil(rows / block[0]), math.ceil(columns / block[1])
    tall, wide = min(ZOOM_LIMIT, room.height // rows), min(ZOOM_LIMIT, room.width // columns)
    tall = max(room.pixel_height, (min(tall, wide) if square else tall) // room.pixel_height * room.pixel_height)
    return _Scale(block, (columns * (min(tall, wide) if square else wide), rows * tall))


def _fit_tiles(stack: Tensor, room: _Room) -> _Scale:
    """The largest tiles that put every channel on one page, or else the smallest that are allowed."""
    channels, rows, columns = stack.shape
    longest = max(rows, columns)
    least = max(SMALLEST_TILE, room.pixel_height * (longest if longest <= SMALL_PLANE else SHRUNKEN_TILE))
    smallest = [max(least, side) for side in AVERAGED_TILES] if room.own_scales and longest > SMALL_PLANE else [least]
    tallest = max(2, room.height - (4 if room.own_scales else 2))

    def sized(side: int) -> _Scale:
        return _fit(rows, columns, room._replace(width=min(side, room.width), height=min(side, tallest)))

    for scale in map(sized, range(min(room.width, room.height), smallest[0] - 1, -1)):
        if math.prod(_grid(scale.size, room)) >= channels:
            return scale
    return max(map(sized, smallest), key=lambda scale: math.prod(scale.size) * math.prod(_grid(scale.size, room)))


def _grid(size: tuple[int, int], room: _Room) -> tuple[int, int]:
    """How many tiles fit across, and how many down."""
    columns, lines = tile_footprint(size, room.own_scales)
    return max(1, (room.width + 1) // columns), max(1, room.height // 2 // lines)


def _paginate(result: Picture, stack: Tensor, request: ReadPicture, room: _Room) -> None:
    channels = len(stack)
    result.across, down = _grid(result.size, room)
    energy = torch.tensor(_energies(stack), dtype=torch.float64, device="cpu")
    order = energy.argsort(descending=True, stable=True).tolist() if request.by_energy else range(channels)
    each = result.across * down
    result.pages = math.ceil(channels / each)
    result.page = max(0, min(request.page, result.pages - 1))
    result.dead = int((energy == 0).sum())
    result.order = [channel for channel in request.only if 0 <= channel < channels][:each]
    result.order = result.order or list(order[result.page * each :][:each])


def _energies(stack: Tensor) -> list[float]:
    """Python's floats, as small tensors kept between the large temporaries would stop the heap from being reused."""
    area = stack[0].numel()
    if area > TRANSFER_CHUNK:
        return [_energy(values) for values in stack]
    energies: list[float] = []
    for group in stack.split(TRANSFER_CHUNK // area):
        for part in group.cpu().split(max(1, CHUNK // area)):
            energies += as_real(part).square().sum((1, 2)).tolist() if area <= CHUNK else [_energy(part)]
    return energies


def _energy(values: Tensor) -> float:
    return sum(float(as_real(chunk).square().sum()) for chunk in chunks(values))


def _fetch(stack: Tensor, channels: list[int]) -> Iterator[tuple[int, Tensor]]:
    """These channels' planes. Neighbours come to the host together, as each transfer waits for the device."""
    waiting, together = sorted(channels), TRANSFER_CHUNK // stack[0].numel()
    while waiting:
        first = waiting[0]
        group = [channel for channel in waiting if channel < first + max(1, together)]
        part = stack[first : group[-1] + 1]
        part = part.cpu() if together else part  # `_extremes` brings a larger plane in pieces.
        yield from ((channel, part[channel - first]) for channel in group)
        del waiting[: len(group)]


def _tile(values: Tensor, channel: int | None, result: Picture) -> Tile:
    if result.style == "rgb":  # Averaged, as a photograph is; a NaN or Inf still takes over its pixel.
        kernel = _kernel(values, result.block)
        pixels = functional.avg_pool2d(as_real(values, torch.float32)[None], kernel, ceil_mode=True)[0]
        return Tile(channel, pixels.tolist())
    (highs, negated_lows), (high_places, low_places) = _extremes(values, result.block, 0, values.shape[1])
    lows = -negated_lows
    dead = not (highs.any() or lows.any())
    if result.style == "line":
        return Tile(channel, [lows[0].tolist(), highs[0].tolist()], dead)
    if result.own_scales:
        return _averaged(values, Tile(channel, [], dead), result.block, lows, highs)
    # The element farthest from the usual stands for its block, so no spike or dip is hidden.
    floor, ceiling = (float(ends.nanmedian().nan_to_num(0, 0, 0)) for ends in (lows, highs))
    usual = min(max(0.0, floor), ceiling)
    lower = usual - lows > highs - usual
    sources = torch.where(lower, low_places, high_places).tolist() if len(result.order) == 1 else []
    return Tile(channel, torch.where(lower, lows, highs).tolist(), dead, sources)


def _averaged(values: Tensor, tile: Tile, block: tuple[int, int], lows: Tensor, highs: Tensor) -> Tile:
    """A NaN or Inf takes over its pixel by itself."""
    kernel = _kernel(values, block)
    bands = values.split(kernel[0] * max(1, CHUNK // (kernel[0] * values.shape[1])))
    means = [
        functional.avg_pool2d(as_real(band.cpu())[None], _kernel(band, block), ceil_mode=True)[0] for band in bands
    ]
    tile.rows = torch.cat(means).tolist()
    if len(ends := torch.cat([lows[lows.isfinite()], highs[highs.isfinite()]])):
        tile.ends = float(ends.min()), float(ends.max())
    peaks = torch.maximum(lows.abs(), highs.abs()).nan_to_num(0, 0, 0)
    usual = peaks.flatten().topk(min(peaks.numel(), 2 + peaks.numel() // 50)).values[-1]
    if block != (1, 1):
        tile.spikes = [(y, x) for y, x in (peaks > SPIKE * usual).nonzero().tolist()]
    return tile


def _kernel(values: Tensor, block: tuple[int, int]) -> tuple[int, int]:
    return min(block[0], values.shape[0]), min(block[1], values.shape[1])


def _extremes(values: Tensor, block: tuple[int, int], start: int, row_length: int) -> tuple[Tensor, Tensor]:
    """The greatest element of each block and the negative of its least (a NaN beats both), and their places.

    `values` is a rectangle of a plane. Places are counted row by row in that plane, and `start` is the rectangle's.
    """
    if values.numel() <= TRANSFER_CHUNK:
        values = values.cpu()
    if values.numel() <= CHUNK:
        real, columns = as_real(values), values.shape[1]
        found, places = functional.max_pool2d_with_indices(
            torch.stack([real, -real]), _kernel(values, block), ceil_mode=True
        )
        return found, start + places // columns * row_length + places % columns
    # Halve it along the edge of a block, or else within the one block that is left.
    counts = [math.ceil(size / side) for size, side in zip(values.shape, block)]
    axis = 0 if counts[0] > 1 or (counts[1] == 1 and values.shape[0] > 1) else 1
    cut = counts[axis] // 2 * block[axis] or values.shape[axis] // 2
    head, tail = values.tensor_split([cut], axis)
    first, first_places = _extremes(head, block, start, row_length)
    second, second_places = _extremes(tail, block, start + (cut if axis else cut * row_length), row_length)
    if counts[axis] > 1:
        return torch.cat([first, second], axis + 1), torch.cat([first_places, second_places], axis + 1)
    first_wins = first.isnan() | (first >= second)
    return torch.where(first_wins, first, second), torch.where(first_wins, first_places, second_places)
