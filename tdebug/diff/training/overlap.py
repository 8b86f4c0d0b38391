"""Lines two runs up, and says what differs at each of the steps that they share."""

import numpy
from numpy.typing import NDArray

from tdebug.protocol.timeline import Reading
from tdebug.recording.steps import ROW, UNKNOWN, Rows
from tdebug.recording.tdb import Scene

Flags = NDArray[numpy.bool_]  # One for each shared step.
WEIGHTS, DATA, RESULTS = ("parameters", "buffers"), ("inputs", "targets"), ("loss", "gradients")
CANDIDATES = 256


class RunSteps:
    def __init__(self, scene: Scene) -> None:
        assert scene.fingerprints is not None
        self.rows: Rows = numpy.frombuffer(scene.fingerprints.rows, ROW)
        self.final, self.cut_short = scene.fingerprints.final, scene.fingerprints.cut_short
        self._curves = scene.timeline.curves if scene.timeline else []

    def readings(self, metric: str, offset: int = 0) -> dict[str, list[Reading]]:
        curves = (curve for curve in self._curves if curve.metric == metric)
        return {curve.name: [(step + offset, figure) for step, figure in curve.readings] for curve in curves}


class Overlap:
    """`offset` is A's step less B's. A place counts from the first shared step, which is A's step `start`."""

    def __init__(self, a: RunSteps, b: RunSteps, offset: int) -> None:
        self.a, self.b, self.offset, self.start = a, b, offset, max(0, offset)
        self.count = max(0, min(len(a.rows), len(b.rows) + offset) - self.start)
        self.ours, self.theirs = a.rows[self.start :][: self.count], b.rows[self.start - offset :][: self.count]

    def differs(self, *columns: str) -> Flags:
        return _any([(self.ours[name] != self.theirs[name]) & ~self.unknown(name) for name in columns])

    def unknown(self, *columns: str) -> Flags:
        return _any([rows[name] == UNKNOWN for name in columns for rows in (self.ours, self.theirs)])

    def parting(self) -> int:
        """The first place with a difference that matters, or `count`. A random state matters only by its effects."""
        return first_set(self.differs(*WEIGHTS, *DATA, *RESULTS))

    def drawn_unequal(self) -> Flags:
        """For each generator too: whether the step drew from it, and its states differed."""
        return _any([self.ours["drawn"], self.theirs["drawn"]]) & self.differs("random")


def line_up(a: RunSteps, b: RunSteps) -> tuple[Overlap, list[str]]:
    """A run that was resumed begins with parameters that the other had. Also returns notes on that."""
    offsets = sorted({*_places(a, b), *(-place for place in _places(b, a))}, key=abs)
    # The parameters stay the same while gradients accumulate, so what follows decides.
    overlaps = [Overlap(a, b, offset) for offset in offsets or [0]]
    scores = [(each.parting(), first_set(each.differs(*DATA))) for each in overlaps]
    best, *tied = (each for each, score in zip(overlaps, scores) if score == max(scores))
    if not best.offset:
        return best, []
    early, late = ("A", "B") if best.offset > 0 else ("B", "A")
    note = f"{late} begins with the weights of {early}'s step {abs(best.offset):,}, so it is lined up there."
    guess = f" That is a guess, as later steps have them too, up to {abs(tied[-1].offset):,}." if tied else ""
    return best, [note + guess]


def _places(run: RunSteps, resumed: RunSteps) -> list[int]:
    start = resumed.rows["parameters"][0]
    places = numpy.flatnonzero(run.rows["parameters"] == start)[:CANDIDATES].tolist() if start != UNKNOWN else []
    return places or ([len(run.rows)] if run.final and run.final[0] == start else [])


def _any(flags: list[Flags]) -> Flags:
    return numpy.asarray(numpy.logical_or.reduce(flags))


def first_set(flags: Flags) -> int:
    """Its place, or their number if none is set."""
    return int(flags.argmax()) if flags.any() else len(flags)
