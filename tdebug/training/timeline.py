"""All the figures that a run keeps across its steps, and their form in a file."""

from dataclasses import replace

import numpy
from msgspec.structs import astuple

from tdebug.protocol.timeline import LAYER_METRICS, RUN_METRICS, Mark, Reading, RunMetric
from tdebug.recording.tdb import schema
from tdebug.training.curves import JUMP, JUMP_WINDOW, Curve, jump
from tdebug.training.layers import Layer, LayerTable, Sample

OUTLINE_ONLY = "This file holds only an outline of the loss and the gradient norm, so the steps of a peak are rough."
_STORED = "<f4"


class Timeline:
    """The program's thread adds to it, and any thread may read it."""

    def __init__(self) -> None:
        self.curves: dict[tuple[RunMetric, str], Curve] = {}  # By metric and series.
        self.layers = LayerTable()
        self.notes: list[str] = []
        self.asynchronous = False  # Whether the model is on an accelerator.
        self.kept: list[int] = []  # These two are replaced, and never changed in place.
        self.marks: list[Mark] = []

    def curve(self, metric: RunMetric, name: str = "") -> Curve:
        """With no name, the metric's main series."""
        key = metric, name or metric
        return self.curves.get(key) or self.curves.setdefault(key, Curve())

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def loss_jump(self, step: int) -> float:
        """How far the loss jumped at this step, if that is the latest. It is 0 for an ordinary step."""
        readings = self.curve("loss").readings
        if not readings or readings[-1][0] != step:
            return 0.0
        size = jump(readings[-1][1], [figure for _, figure in readings[-1 - JUMP_WINDOW : -1]])
        return size if size > JUMP else 0.0

    def as_saved(self) -> schema.Timeline:
        table = self.layers
        samples = [replace(each, figures=dict(each.figures)) for each in list(table.samples)]  # Before their layers.
        return schema.Timeline(
            [schema.Curve(*key, curve.readings, curve.thinned_until) for key, curve in list(self.curves.items())],
            [
                schema.Layer(layer.root, layer.module, layer.parameter, layer.classes, column in table.estimated)
                for column, layer in enumerate(table.layers)
            ],
            [
                schema.Sample(
                    each.step, each.jump, {name: row.astype(_STORED).tobytes() for name, row in each.figures.items()}
                )
                for each in samples
            ],
            self.notes,
            self.asynchronous,
            marks=[schema.Mark(mark.step, mark.target) for mark in self.marks],
        )

    def restore(self, scene: schema.Scene) -> None:
        """Metrics that this release does not know are left out."""
        saved = scene.timeline
        if saved is None:
            self._restore_outline("loss", scene.losses)
            self._restore_outline("gradnorm", scene.gradient_norms)
            return
        self.notes, self.asynchronous, table = saved.notes, saved.asynchronous, self.layers
        self.marks = [
            Mark(step, "skipstep" if to is None else "rollback", to) for step, to in map(astuple, saved.marks)
        ]
        for metric in RUN_METRICS:
            for row in (row for row in saved.curves if row.metric == metric):
                curve = self.curve(metric, row.name)
                curve.readings, curve.thinned_until = row.readings, row.thinned_until
        table.layers = [Layer(each.root, each.module, each.parameter, each.classes) for each in saved.layers]
        table.estimated = {column for column, each in enumerate(saved.layers) if each.estimated}
        for each in saved.samples:
            rows = {
                name: numpy.frombuffer(each.figures[name], _STORED) for name in LAYER_METRICS if name in each.figures
            }
            table.samples.append(Sample(each.step, each.jump, rows))

    def _restore_outline(self, metric: RunMetric, points: list[tuple[int, float, float, float]]) -> None:
        """A file without a timeline has the extremes of each run of steps, but not the steps that they were at."""
        readings: list[Reading] = []
        for step, low, high, last in points:
            room = step - 1 - (readings[-1][0] if readings else -1)
            others = [figure for figure in dict.fromkeys((high, low)) if figure != last][:room]
            readings += [*zip(range(step - len(others), step), others), (step, last)]
            if others:
                self.note(OUTLINE_ONLY)
        self.curve(metric).readings = readings
