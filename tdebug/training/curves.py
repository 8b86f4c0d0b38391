"""The loss and the gradient norm by training step, in constant memory."""

import math
from collections.abc import Iterable

from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.protocol.views import Finding, Point
from tdebug.recording.log import Pass
from tdebug.recording.values import Value
from tdebug.training.readings import Readings, unscaled_loss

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


class Curves(Observer):
    def __init__(self, engine: Engine, readings: Readings) -> None:
        self._engine, self._readings = engine, readings
        self.losses, self.gradient_norms = Curve(), Curve()

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        (loss, _), step = unscaled_loss(self._engine, backward_pass), self._engine.loop.step

        def add(loss: Value) -> None:
            if ends := loss.range():
                self.losses.add(step, ends[0])

        if loss is not None:
            self._readings.record([loss], lambda: add(loss))
        return ()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        if not self._engine.settings.watch:
            return ()
        (_, scale), step = unscaled_loss(self._engine, backward_pass), self._engine.loop.step
        norm = self._readings.gradient_norm(backward_pass)

        def add() -> None:
            if norm.known and (factors := scale.range() if scale else [1.0]):
                self.gradient_norms.add(step, norm.figure() / (factors[0] or 1.0))

        self._readings.record([*norm.values, *filter(None, [scale])], add)
        return ()
