"""Gathers the evidence about a spike: the sample, the batch against the weights, and the layer that moved first."""

from collections.abc import Callable
from functools import partial

import numpy
import torch
from torch import Tensor

from tdebug.diagnosis.rules.loop.loss_spike import Crossing, Evidence, Mover, Outlier, Spike
from tdebug.engine.engine import Engine
from tdebug.engine.replay.player import EarlierWeights, measure
from tdebug.engine.replay.tape import Tape
from tdebug.protocol.options import Refusal
from tdebug.protocol.timeline import LayerMetric
from tdebug.recording.gradients import gradient_of
from tdebug.tensors.layout import is_ordinary
from tdebug.tensors.statistics import summarize
from tdebug.training.keeping import KeptStep
from tdebug.training.layers import LayerTable

RECENT_SAMPLES = 12
OUTLIER_RATIO = 10
# What each figure is called, and the multiple of its usual at which it has moved. A cause comes before its effects.
_MOVES: dict[LayerMetric, tuple[str, float]] = {
    "weight": ("norm", 1.5),
    "out": ("output", 3.0),
    "update": ("update", 8.0),
}


def sample_by_gradient(engine: Engine, evidence: Evidence) -> None:
    """From the recording alone: the row that has most of the gradient at the model's output."""
    for snapshot in reversed(list(engine.snapshots)):
        call = snapshot.call
        sizes = [value.layout.shape[0] for value in call.inputs() if value.layout.shape][:1]
        for value in call.outputs() if call.step == evidence.spike.step and snapshot.tree.parameters else ():
            gradient = gradient_of(engine.recording, value)
            if gradient and sizes > [1] and list(value.layout.shape[:1]) == sizes and not gradient.missing():
                squares = gradient.read().cpu().abs().double().reshape(sizes[0], -1).square().sum(1)
                first, second = squares.topk(2).values.tolist()
                if first > 25 * second and (share := first / float(squares.sum())) > 0.5:
                    evidence.sample, evidence.sample_share = int(squares.argmax()), share
                return


def experiment(
    engine: Engine, evidence: Evidence, tape: Tape, weights: EarlierWeights | None, kept: list[KeptStep]
) -> None:
    """Call the model again. With no `weights`, those of now are the spike's. Raises Refusal."""
    spike = evidence.spike
    figure = partial(measure, engine, gradient=spike.metric != "loss")
    whole = figure(tape, weights)
    if not spike.explains(whole - spike.usual):
        raise Refusal("calling the model again did not repeat the spike")
    found = _worst_row(tape.batch_size, lambda edit: figure(tape, weights, edit=edit))
    evidence.sample = evidence.sample_share = None
    if found and found[1] - spike.usual < (whole - spike.usual) / 2:
        evidence.sample, evidence.without_sample = found
    alike = [
        (each.state, each.tape)
        for each in kept
        if each.step < spike.step and each.tape and not each.at_spike and each.tape.line == tape.line
    ]
    if not alike:
        raise Refusal("no earlier step is kept")
    state, earlier = alike[-1]
    that_batch_now, then = figure(earlier, weights), EarlierWeights(state)
    evidence.crossing = Crossing(earlier.step, figure(tape, then), that_batch_now, figure(earlier, then))
    evidence.outlier = _outlier(tape, earlier)


def _outlier(tape: Tape, earlier: Tape) -> Outlier | None:
    """The first of the batch's tensors of floats that is far larger than it was. Tapes of one line list them alike."""
    if len(tape.constants) != len(earlier.constants):
        return None
    for kept in zip(tape.constants.values(), earlier.constants.values()):
        now, then = (each.read() for each in kept)
        alike = all(is_ordinary(each) and each.is_floating_point() for each in (now, then))
        if alike and now.shape[:1] == (tape.batch_size,) and now.shape[1:] == then.shape[1:]:
            large, usual = (max(-(stats.min or 0), stats.max or 0) for stats in map(summarize, (now, then)))
            if 0 < OUTLIER_RATIO * usual < large:
                return Outlier(list(now.shape), large, usual)
    return None


def _worst_row(size: int, figure: Callable[[Callable[[Tensor], Tensor]], float]) -> tuple[int, float] | None:
    """By halves: the row without which the figure is lowest, and that figure. Other rows take the place of a half."""

    def without(rows: range) -> float:
        others = [row for row in range(size) if row not in rows]
        order = [others[row % len(others)] if row in rows else row for row in range(size)]
        return figure(lambda tensor: tensor[torch.tensor(order)] if tensor.shape[:1] == (size,) else tensor)

    suspects, lowest = range(size), None
    while len(suspects) > 1:
        halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        lowest, suspects = min(((without(half), half) for half in halves), key=lambda pair: pair[0])
    return None if lowest is None else (suspects[0], lowest)


def first_mover(table: LayerTable, spike: Spike) -> Mover | None:
    """The earliest of the latest samples in which a layer stands out from the samples before it, and stays so."""
    samples = [sample for sample in table.samples if sample.step <= spike.step][-2 * RECENT_SAMPLES :]
    found: list[tuple[int, int, Mover]] = []
    for order, (metric, (noun, least)) in enumerate(_MOVES.items()):
        having, matrix = table.matrix(metric, samples)
        for place in reversed(range(3, len(having))):
            before = matrix[max(0, place - 5) : place]
            usual = numpy.median(before, 0)
            known = usual[usual > 0]
            if not known.size or having[place].step < spike.step - 64:
                break
            # A bias that starts near zero multiplies in any healthy run.
            floor = numpy.median(known) if metric == "weight" else 0.0
            with numpy.errstate(all="ignore"):
                multiples = numpy.where(before.min(0) > 0, matrix[place] / numpy.maximum(usual, floor), 0)
            if not (moved := numpy.flatnonzero(multiples >= least).tolist()):
                break
            inner = (column for column in moved if not _holds_another(table, column, moved))
            column = next(inner) if metric == "out" else int(multiples.argmax())
            layer, step = table.layers[column], having[place].step
            multiple = float(matrix[place, column] / usual[column])
            mover = Mover(layer.path or layer.root, noun, multiple, step, having[place - 1].step)
            found.append((step, order, mover))
    return min(found, key=lambda each: each[:2])[2] if found else None


def _holds_another(table: LayerTable, column: int, columns: list[int]) -> bool:
    """A module is listed before those inside it, but returns after them."""
    outer = table.layers[column]
    prefix = f"{outer.module}." if outer.module else ""
    inner = (table.layers[other] for other in columns if other != column)
    return any(each.root == outer.root and each.module.startswith(prefix) for each in inner)
