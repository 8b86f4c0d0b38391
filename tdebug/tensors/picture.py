"""A tensor reduced to the pixels that a pane can show. A character cell is one pixel wide and two high."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import ReadPicture
from tdebug.protocol.tensors import Axes, Picture, Tile
from tdebug.tensors.layout import CHUNK, as_real, chunks
from tdebug.tensors.window import clamp_index, plane

SMALLEST_TILE = 10
LINE_HEIGHT = 8
SIDE_LIMIT = 1000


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


def picture(tensor: Tensor, hint: str, request: ReadPicture) -> Picture:
    shape = tuple(tensor.shape)
    index = clamp_index(request.index, tensor)
    axes = request.axes or default_axes(shape, hint)
    stack = plane(tensor, index, [axes.tile, axes.row, axes.column])
    channels, rows, columns = stack.shape
    width, height = (max(2, min(side, SIDE_LIMIT)) for side in (request.width, request.height))
    result = Picture(
        style="line" if axes.row is None else "heat",
        axes=axes, index=index, shape=shape, tiles=[], across=1, size=(width, 2 * height), low=0, high=0,
    )  # fmt: skip
    if hint == "image" and request.rgb and request.channel is None and channels == 3 and min(rows, columns) >= 4:
        result.style, result.order = "rgb", [0, 1, 2]
        result.size = _fit(rows, columns, width, 2 * height)
    elif request.channel is not None or channels == 1:
        result.order = [max(0, min(request.channel or 0, channels - 1))]
        if result.style == "heat":
            result.size = _fit(rows, columns, width, 2 * height)
    else:
        _paginate(result, stack, request, width, height)
    for channel in result.order:
        result.tiles.append(_tile(stack[channel], channel if axes.tile is not None else None, result))
    finite = [value for tile in result.tiles for row in tile.rows for value in row if math.isfinite(value)]
    result.low, result.high = min(finite, default=0.0), max(finite, default=0.0)
    result.reduced = columns > result.size[0] or rows > result.size[1]
    return result


def _fit(rows: int, columns: int, width: int, height: int) -> tuple[int, int]:
    """Square pixels for a roughly square plane; whole multiples when enlarging, so that elements look alike."""
    scale = min(width / columns, height / rows)
    across, down = (scale, scale) if 0.5 <= rows / columns <= 2 else (width / columns, height / rows)
    across, down = (min(math.floor(factor), 8) if factor >= 1 else factor for factor in (across, down))
    return max(1, round(columns * across)), max(1, round(rows * down))


def _paginate(result: Picture, stack: Tensor, request: ReadPicture, width: int, height: int) -> None:
    channels, rows, columns = stack.shape

    def grid(size: tuple[int, int]) -> tuple[int, int]:  # Each tile has a label above it and a gap beside it.
        return max(1, (width + 1) // (max(size[0], 4) + 1)), max(1, height // (math.ceil(size[1] / 2) + 1))

    if result.style == "line":
        result.size = width, LINE_HEIGHT
    else:
        least = SMALLEST_TILE if max(rows, columns) > SMALLEST_TILE else max(rows, columns, 6)
        for side in range(max(least, min(width, 2 * height)), least - 1, -1):
            result.size = _fit(rows, columns, min(side, width), min(side, 2 * height - 2))
            if math.prod(grid(result.size)) >= channels:
                break
    result.across, down = grid(result.size)
    parts = stack.split(max(1, CHUNK // (rows * columns)))
    energy = torch.tensor([each for part in parts for each in _energies(part)], dtype=torch.float64)
    order = energy.argsort(descending=True, stable=True) if request.by_energy else torch.arange(channels)
    each = result.across * down
    result.pages = math.ceil(channels / each)
    result.page = max(0, min(request.page, result.pages - 1))
    result.dead = int((energy == 0).sum())
    result.order = [channel for channel in request.only if 0 <= channel < channels][:each]
    result.order = result.order or order[result.page * each :][:each].tolist()


def _energies(planes: Tensor) -> list[float]:
    """Python's floats, as small tensors kept between the large temporaries would stop the heap from being reused."""
    if len(planes) > 1:
        return as_real(planes).square().sum((1, 2)).tolist()
    return [sum(float(as_real(chunk).square().sum()) for chunk in chunks(planes))]


def _tile(values: Tensor, channel: int | None, result: Picture) -> Tile:
    rows, columns = values.shape
    width, height = min(columns, result.size[0]), min(rows, result.size[1])
    if result.style == "rgb":  # Averaged, as a photograph is; a NaN or Inf still takes over its pixel.
        pixels = functional.adaptive_avg_pool2d(as_real(values, torch.float32)[None], (height, width))[0]
        return Tile(channel, pixels.tolist())
    (highs, high_places), (lows, low_places) = (_pool(values, height, width, sign) for sign in (1, -1))
    dead = not (highs.any() or lows.any())
    if result.style == "line":
        return Tile(channel, [lows[0].tolist(), highs[0].tolist()], dead)
    # The element farthest from the usual stands for its block, so no spike or dip is hidden.
    floor, ceiling = (float(ends.nanmedian().nan_to_num(0, 0, 0)) for ends in (lows, highs))
    usual = min(max(0.0, floor), ceiling)
    lower = usual - lows > highs - usual
    sources = torch.where(lower, low_places, high_places).tolist() if len(result.order) == 1 else []
    return Tile(channel, torch.where(lower, lows, highs).tolist(), dead, sources)


def _pool(values: Tensor, height: int, width: int, sign: int) -> tuple[Tensor, Tensor]:
    """Each block's greatest element (or least, with a sign of -1; a NaN beats both) and its place in the plane."""
    rows, columns = values.shape
    if values.numel() > CHUNK:  # Halve it along block edges, or within the one block that is left.
        axis = 0 if height > 1 or (width == 1 and rows >= columns) else 1
        blocks = (height, width)[axis]
        cut = values.shape[axis] * (blocks // 2) // blocks if blocks > 1 else values.shape[axis] // 2
        halves, places = [], []
        for start, part, share in zip((0, cut), values.tensor_split([cut], axis), (blocks // 2, blocks - blocks // 2)):
            size = (max(1, share), width) if axis == 0 else (height, max(1, share))
            pooled, place = _pool(part, *size, sign)
            row, column = place // part.shape[1], place % part.shape[1]
            halves.append(pooled)
            places.append((row + start) * columns + column if axis == 0 else row * columns + column + start)
        if blocks > 1:
            return torch.cat(halves, axis), torch.cat(places, axis)
        first = halves[0].isnan() | (halves[0] * sign >= halves[1] * sign)
        return torch.where(first, halves[0], halves[1]), torch.where(first, places[0], places[1])
    pooled, place = functional.adaptive_max_pool2d_with_indices((as_real(values) * sign)[None], (height, width))
    return (pooled[0] * sign).cpu(), place[0].cpu()
