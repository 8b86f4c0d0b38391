"""Requests about one tensor, which the client names by its handle."""

from torch import Tensor

from tdebug.agent.handlers.context import Context, handles
from tdebug.agent.views.calls import origin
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
    tensor = context.run.handles[request.handle][0].read()
    return window.window(tensor, request.corner, request.row_axis, request.column_axis, request.rows, request.columns)


@handles
def read_picture(request: requests.ReadPicture, context: Context) -> Picture:
    value, info = context.run.handles[request.handle]
    return picture.picture(value.read(), info.hint, request, info.axes)


@handles
def read_origin(request: requests.ReadOrigin, context: Context) -> Origin:
    return origin(context.run, context.run.handles[request.handle][0])
