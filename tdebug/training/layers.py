"""Each layer's figures at the steps that were sampled, in constant memory."""

from dataclasses import dataclass, field
from itertools import groupby

import numpy
from numpy.typing import NDArray

from tdebug.protocol.timeline import LAYER_METRICS, LayerMetric

Figures = NDArray[numpy.float32]
MISSING = -1.0  # Every figure is a norm, so none is negative. NaN would not do: it is a figure.
FIRST_STEPS = 10
RECENT = 64  # Samples.
JUMPS = 96
SPANS = 96
SAMPLE_LIMIT = 320
LAYER_LIMIT = 8192


@dataclass(frozen=True)
class Layer:
    """A parameter, or a module's output."""

    root: str  # Its root's class, with a number if several live roots are of that class.
    module: str
    parameter: str  # Its name within the module. Empty for an output.
    classes: tuple[str, ...] = field(default=(), compare=False)

    @property
    def path(self) -> str:
        return ".".join(filter(None, (self.module, self.parameter)))


@dataclass(eq=False)
class Sample:
    step: int
    jump: float = 0.0  # That of the loss, if it jumped.
    figures: dict[LayerMetric, Figures] = field(default_factory=dict)  # By column. Later columns may be absent.


class LayerTable:
    """One thread adds to it, and any may read it."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.samples: list[Sample] = []
        self.estimated: set[int] = set()  # The columns whose update is worked out from some of their elements.
        self._columns: dict[Layer, int] = {}

    def column(self, layer: Layer) -> int | None:
        """None if the table is full."""
        if layer not in self._columns and len(self.layers) < LAYER_LIMIT:
            self._columns[layer] = len(self.layers)
            self.layers.append(layer)
        return self._columns.get(layer)

    def sample(self, step: int) -> Sample:
        """The latest sample if it is of this step, or else a new one."""
        if not self.samples or self.samples[-1].step != step:
            if len(self.samples) >= SAMPLE_LIMIT:
                self._thin()
            self.samples.append(Sample(step))
        return self.samples[-1]

    def put(self, sample: Sample, metric: LayerMetric, figures: dict[int, float]) -> None:
        if figures:
            row = numpy.full(max(figures) + 1, MISSING, numpy.float32)
            with numpy.errstate(over="ignore"):
                row[list(figures)] = list(figures.values())
            sample.figures[metric] = row

    def matrix(self, metric: LayerMetric, samples: list[Sample] | None = None) -> tuple[list[Sample], Figures]:
        """The samples that have this metric, and their figures with a column for each layer."""
        having = [sample for sample in list(self.samples if samples is None else samples) if metric in sample.figures]
        rows = [sample.figures[metric] for sample in having]
        matrix = numpy.full((len(rows), len(self.layers)), MISSING, numpy.float32)
        for line, row in zip(matrix, rows):
            line[: len(row)] = row
        return having, matrix

    def _thin(self) -> None:
        """Keep the first samples, the latest, the greatest jumps, and the one that stands out most in each span."""
        old, recent = self.samples[FIRST_STEPS:-RECENT], self.samples[-RECENT:]
        jumps = sorted((sample for sample in old if sample.jump), key=lambda sample: -sample.jump)
        kept, rises = set(jumps[:JUMPS]), self._rises(old)
        shift = (old[-1].step // SPANS).bit_length()
        for _, span in groupby(old, lambda sample: sample.step >> shift):
            kept.add(max(span, key=rises.__getitem__))
        self.samples = [*self.samples[:FIRST_STEPS], *(sample for sample in old if sample in kept), *recent]

    def _rises(self, samples: list[Sample]) -> dict[Sample, float]:
        """For each sample, the greatest multiple of its usual that any of its figures reaches."""
        rises = dict.fromkeys(samples, 0.0)
        for metric in LAYER_METRICS:
            having, matrix = self.matrix(metric, samples)
            for sample, rise in zip(having, multiples(matrix, usual(matrix)).max(1, initial=0).tolist()):
                rises[sample] = max(rises[sample], rise)
        return rises


def usual(matrix: Figures) -> Figures:
    """Each column's median, of its finite figures above zero. MISSING where it has none."""
    if not len(matrix):
        return numpy.full(matrix.shape[1], MISSING, numpy.float32)
    ordered = numpy.sort(numpy.where(matrix > 0, matrix, numpy.inf), 0)
    counts = numpy.isfinite(ordered).sum(0)
    middle = ordered[numpy.maximum(counts - 1, 0) // 2, numpy.arange(matrix.shape[1])]
    return numpy.where(counts > 0, middle, MISSING).astype(numpy.float32)


def multiples(matrix: Figures, usuals: Figures) -> Figures:
    """Each figure over its layer's usual. A NaN counts as the greatest, and what is missing stays negative."""
    with numpy.errstate(all="ignore"):
        ratios = matrix / numpy.abs(usuals)
    return numpy.where(numpy.isnan(ratios), numpy.inf, ratios).astype(numpy.float32)
