"""A figure by training step, in constant memory."""

import math

from tdebug.protocol.views import Point

POINT_LIMIT = 256


class Curve:
    def __init__(self) -> None:
        self.points: list[Point] = []
        self._width = 1  # The steps that one point covers.

    def add(self, step: int, figure: float) -> None:
        points = self.points
        if points and step // self._width == points[-1].step // self._width:
            points[-1] = _merge(points[-1], Point(step, figure, figure, figure))
            return
        points.append(Point(step, figure, figure, figure))
        if len(points) > POINT_LIMIT:
            self._width *= 2
            self.points = [*map(_merge, points[::2], points[1::2]), points[-1]]


def _merge(first: Point, second: Point) -> Point:
    finite = [figure for point in (first, second) for figure in (point.low, point.high) if math.isfinite(figure)]
    return Point(second.step, min(finite, default=second.last), max(finite, default=second.last), second.last)
