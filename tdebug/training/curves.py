"""One figure by training step, in constant memory."""

import math
from collections.abc import Iterable, Sequence
from heapq import nlargest
from itertools import groupby
from operator import itemgetter

from tdebug.protocol.timeline import Reading
from tdebug.protocol.views import Point

EXACT = 256  # The latest readings, which are never thinned.
SPANS = 256  # The older ones keep their extremes in each of at most this many runs of steps.
SPIKES = 128
READING_LIMIT = 1536
JUMP_WINDOW = 16
JUMP = 3.0  # A `jump` above this is a spike.
_figure = itemgetter(1)


def jump(figure: float, others: Sequence[float]) -> float:
    """How far a figure lies from the median of its neighbours, in units of the range of their middle half."""
    if not math.isfinite(figure):
        return math.inf
    ordered = sorted(filter(math.isfinite, others))
    if not ordered:
        return 0.0
    quarter = len(ordered) // 4
    low, middle, high = ordered[quarter], ordered[len(ordered) // 2], ordered[-1 - quarter]
    # A ripple on a flat curve is no jump. Three times the median is one, however steep or noisy the curve is.
    unit = max(high - low, abs(middle) / 50, 1e-30)
    return abs(figure - middle) / (min(unit, 2 * middle / JUMP) if low > 0 else unit)


class Curve:
    """Thinning drops readings and never averages them, so each one is the true figure of its step.

    One thread adds to it, and any may copy `readings`.
    """

    def __init__(self, readings: Iterable[Reading] = ()) -> None:
        self.readings = list(readings)
        self.thinned_until = -1  # Readings up to this step may have been dropped.
        self._spikes: list[tuple[float, Reading]] = []

    def add(self, step: int, figure: float) -> None:
        """A second figure for the latest step replaces the first."""
        readings = self.readings
        if readings and readings[-1][0] == step:
            readings[-1] = step, figure
            return
        readings.append((step, figure))
        if len(readings) > READING_LIMIT:
            self._thin()

    def _thin(self) -> None:
        old, recent = self.readings[:-EXACT], self.readings[-EXACT:]
        fresh = [reading for reading in old if reading[0] > self.thinned_until]
        self._spikes = nlargest(SPIKES, [*self._spikes, *_spikes(fresh)])
        kept = {old[0], *(reading for _, reading in self._spikes)}
        for span in _spans(old):
            kept.update(_extremes(span))
        self.thinned_until, self.readings = old[-1][0], [*sorted(kept), *recent]

    def points(self) -> list[Point]:
        """An outline of the whole curve, small enough to send with every status."""
        points = []
        for span in _spans(list(self.readings)):
            step, last = span[-1]
            finite = [figure for _, figure in span if math.isfinite(figure)] or [last]
            points.append(Point(step, min(finite), max(finite), last))
        return points


def _spans(readings: list[Reading]) -> list[list[Reading]]:
    """Their width is a power of two, so a later, wider span is made of whole earlier ones."""
    shift = (readings[-1][0] // SPANS).bit_length() if readings else 0
    return [list(span) for _, span in groupby(readings, lambda reading: reading[0] >> shift)]


def _extremes(readings: list[Reading]) -> list[Reading]:
    """The least, the greatest, and the first that is not finite."""
    finite = [reading for reading in readings if math.isfinite(reading[1])]
    ends = [min(finite, key=_figure), max(finite, key=_figure)] if finite else []
    if len(finite) < len(readings):
        ends.append(next(reading for reading in readings if not math.isfinite(reading[1])))
    return ends


def _spikes(readings: list[Reading]) -> Iterable[tuple[float, Reading]]:
    """A span's extremes alone would lose a second spike in it, or one that is lower than where the span began."""
    for start in range(0, len(readings), JUMP_WINDOW):
        window = readings[start : start + JUMP_WINDOW]
        figures = [figure for _, figure in readings[max(0, start - JUMP_WINDOW // 2) : start + JUMP_WINDOW]]
        for reading in set(_extremes(window)):
            if JUMP < (size := jump(reading[1], figures)) < math.inf:
                yield size, reading
