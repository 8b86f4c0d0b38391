"""Requests about one tensor, which the client names by its handle."""

from functools import partial

from torch import Tensor

from tdebug.agent.handlers.context import Context, handles
from tdebug.agent.views.calls import origin
from tdebug.agent.views.naming import naming_near
from tdebug.protocol import requests
from tdebug.protocol.tensors import Histogram, Picture, Stats, Window
from tdebug.protocol.views import Origin
from tdebug.tensors import histogram, picture, statistics, window


def _with_stats(context: Context, handle: int) -> tuple[Tensor, Stats]:
    value, _ = context.run.handles[handle]
    return value.read(), value.summary() or Stats()


@handles
def read_histogram(request: requests.ReadHistogram, context: Context) -> Histogram:
    cache, key = context.run.cache, ("histogram", request.handle, request.bins)
    if key not in cache:
        cache[key] = histogram.histogram(*_with_stats(context, request.handle), request.bins)
    found: Histogram = cache[key]
    return found


@handles
def locate(request: requests.Locate, context: Context) -> list[int]:
    return statistics.locate(*_with_stats(context, request.handle), request.what)


@handles
def read_window(request: requests.ReadWindow, context: Context) -> Window:
    run, (value, info) = context.run, context.run.handles[request.handle]
    place = request.corner, request.row_axis, request.column_axis, request.rows, request.columns
    found, naming = window.window(value.read(), *place), naming_near(run, run.recording.get(info.call))
    if (hidden := run.cache.get(("hidden", value.id))) is not None:
        pairs = zip(found.cells, window.window(hidden, *place).cells)
        found.cells = [["masked" if mark == "True" else cell for cell, mark in zip(*pair)] for pair in pairs]

    def names(axis: int | None, count: int) -> list[str]:
        namer = naming.namer(value, axis, found.corner)
        return [namer(found.corner[axis or 0] + number) for number in range(count)] if namer else []

    found.row_labels, found.column_labels = (
        names(found.row_axis, len(found.cells)),
        names(found.column_axis, len(found.cells[0])),
    )
    return found


@handles
def read_picture(request: requests.ReadPicture, context: Context) -> Picture:
    value, info = context.run.handles[request.handle]
    namer = partial(naming_near(context.run, context.run.recording.get(info.call)).namer, value)
    return picture.picture(
        value.read(), info.hint, request, info.axes, namer, context.run.cache.get(("hidden", value.id))
    )


@handles
def read_origin(request: requests.ReadOrigin, context: Context) -> Origin:
    return origin(context.run, context.run.handles[request.handle][0])
