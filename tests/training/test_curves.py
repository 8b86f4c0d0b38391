"""What is kept of a long run."""

import math
import random

from tdebug.recording.tdb import Scene
from tdebug.training import curves, layers
from tdebug.training.curves import Curve
from tdebug.training.layers import Layer, LayerTable
from tdebug.training.timeline import Timeline


def test_a_curve_keeps_true_readings_every_spike_and_its_last_steps():
    noise = random.Random(0)
    figures = [(0.1 + 10 * math.exp(-step / 50)) * noise.uniform(0.9, 1.1) for step in range(100_000)]
    # The first is lower than the start of its span, and the next two share a span.
    spikes = {400: 3.0, 54_321: 9.0, 54_400: 5.0, 70_000: -2.0, 80_000: math.inf}
    curve, longest = Curve(), 0
    for step, figure in enumerate(figures):
        figures[step] = spikes.get(step, figure)
        curve.add(step, figures[step])
        longest = max(longest, len(curve.readings))
    kept = dict(curve.readings)
    assert longest <= curves.READING_LIMIT and list(kept) == sorted(kept)
    assert all(figure == figures[step] for step, figure in kept.items())
    assert {0, *spikes, *range(100_000 - 256, 100_000)} <= kept.keys()
    points = curve.points()
    assert len(points) <= 256 and 9 in [point.high for point in points] and points[-1].last == figures[-1]


def test_the_table_keeps_the_first_steps_the_jumps_and_a_layers_own_spike():
    table, longest = LayerTable(), 0
    columns = [table.column(Layer("Net", str(number), "weight")) for number in range(3)]
    for step in range(5000):
        sample = table.sample(step)
        sample.jump = 5.0 * (step in (1234, 1235))
        table.put(sample, "grad", dict(zip(columns, (100.0, 1.0 + 8 * (step == 2345), 0.01))))
        longest = max(longest, len(table.samples))
    assert longest <= layers.SAMPLE_LIMIT
    assert {*range(10), 1234, 1235, 2345, 4999} <= {sample.step for sample in table.samples}


def test_a_second_jump_is_seen_right_after_a_huge_one():
    timeline, noise, jumps = Timeline(), random.Random(0), []
    for step in range(200):
        timeline.curve("loss").add(step, {100: 1e6, 103: 2.0}.get(step, noise.uniform(0.9, 1.1)))
        jumps += [step] if timeline.loss_jump(step) and step > 10 else []
    assert {100, 103} <= set(jumps) and len(jumps) <= 5


def test_a_file_from_before_the_timeline_shows_its_curves():
    exact, thinned = Timeline(), Timeline()
    exact.restore(Scene(losses=[(0, 2.0, 2.0, 2.0), (1, 1.0, 1.0, 1.0)], gradient_norms=[(0, 5.0, 5.0, 5.0)]))
    assert exact.curve("loss").readings == [(0, 2), (1, 1)] and exact.curve("gradnorm").readings == [(0, 5)]
    thinned.restore(Scene(losses=[(3, 1.0, 9.0, 2.0), (7, 0.5, 0.7, 0.5)]))
    assert thinned.curve("loss").readings == [(1, 9), (2, 1), (3, 2), (6, 0.7), (7, 0.5)]
    assert thinned.notes and not exact.notes
