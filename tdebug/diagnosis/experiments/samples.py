"""Tests whether one sample's output depends on the other samples.

The model is called again in eval mode, which turns off BatchNorm's statistics and dropout, with every other sample
replaced. Only if the remaining sample's output changes is it called a few more times, to find the op.
"""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from torch import Tensor

from tdebug.diagnosis.analysis.axes import reduced_axes
from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import is_op
from tdebug.diagnosis.analysis.roles import BATCH
from tdebug.diagnosis.experiments.crossing import Crossing, OpLog, find_crossing, largest_change
from tdebug.diagnosis.experiments.rerun import ModelRaised, Rerun, call_module, evaluating
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call
from tdebug.recording.structure import rebuild, tensors_in


@dataclass
class BatchGuess:
    """A guess at which axes of one input and one output hold the samples."""

    rerun: Rerun
    input: int  # Positions among the root's tensors.
    output: int
    input_axis: int
    output_axis: int
    size: int
    kept: int  # The sample that is watched.
    also: tuple[int, ...] = ()  # Other inputs with a row for each sample.

    def others_replaced(self, batch: Tensor) -> Tensor:
        return batch.copy_(batch.narrow(self.input_axis, self.kept, 1).clone())

    def kept_replaced(self, batch: Tensor) -> Tensor:
        batch.select(self.input_axis, self.kept).copy_(batch.select(self.input_axis, 0 if self.kept else 1))
        return batch

    def run(self, edit: Callable[[Tensor], Tensor] | None = None, log: OpLog | None = None) -> Tensor:
        """The kept sample's output. It is a view, which keeps the whole output alive."""
        inputs = self.rerun.inputs()
        varied = {id(tensors_in(inputs)[number]) for number in (self.input, *self.also)}
        inputs = rebuild(inputs, lambda tensor: edit(tensor) if edit and id(tensor) in varied else tensor)
        with evaluating(self.rerun) as module:
            outputs = tensors_in(call_module(module, inputs, log or nullcontext()))[self.output :]
        axis = self.output_axis
        if not outputs or not outputs[0].is_floating_point() or outputs[0].shape[axis : axis + 1] != (self.size,):
            raise Refusal("the model returned other shapes when it was called again")
        return outputs[0].detach().select(axis, self.kept)

    def baseline(self) -> Tensor:
        return self.run().to("cpu", copy=True)

    def change(self, before: Tensor, edit: Callable[[Tensor], Tensor] | None, log: OpLog | None = None) -> float:
        after = self.run(edit, log)
        if after.shape != before.shape:
            raise Refusal("the model returned other shapes when it was called again")
        return largest_change(before, after)


@dataclass
class Mixing:
    guess: BatchGuess
    change: float
    crossing: Crossing | None


def find_mixing(index: DataflowIndex, rerun: Rerun) -> Mixing | None:
    guess, *others = _guesses(rerun)
    before = guess.baseline()
    change = guess.change(before, guess.others_replaced)
    if not change and (also := _other_batches(rerun, guess)):
        with suppress(ModelRaised):  # They are no samples after all.
            guess = replace(guess, also=also)
            change, others = guess.change(before, guess.others_replaced), []
    if not change and _has_extremum_over_batch(index, rerun.call):  # The watched sample may be the one that holds it.
        guess, others = replace(guess, kept=0), []
        before = guess.baseline()
        change = guess.change(before, guess.others_replaced)
    # If the samples are apart along any axis, that axis is the batch.
    if not change or not all(other.change(other.baseline(), other.others_replaced) for other in others):
        return None
    logs = [OpLog(index, rerun.call, guess.size) for _ in range(3)]
    if guess.change(before, None, logs[0]):
        raise Refusal("the model gives another result each time, even in eval mode")
    guess.run(guess.others_replaced, logs[1])
    guess.run(guess.kept_replaced, logs[2])
    # A statistic for a log or an auxiliary loss is not among the ops that feed the output.
    relevant = index.feeding(rerun.call.outputs()[guess.output])
    return Mixing(guess, change, find_crossing(logs, guess.size, guess.kept, relevant))


def _other_batches(rerun: Rerun, guess: BatchGuess) -> tuple[int, ...]:
    """A square input may be a mask over positions, which only happens to have as many rows."""
    layouts = [(number, value.layout) for number, value in enumerate(rerun.call.inputs()) if number != guess.input]
    rows = [(number, layout) for number, layout in layouts if layout.shape[:1] == (guess.size,) and not layout.kind]
    return tuple(number for number, layout in rows if layout.shape != (guess.size, guess.size))


def _has_extremum_over_batch(index: DataflowIndex, root: Call) -> bool:
    ops = (op for op in index.ops if is_op(op, Op.EXTREMUM) and index.root_of[op.id] is root)
    labels = (index.roles.labels(op.inputs()[0])[axis] for op in ops for axis in reduced_axes(op))
    return any(index.roles.role_of(factor) == BATCH for label in labels for factor in label)


def _guesses(rerun: Rerun) -> list[BatchGuess]:
    """Every way to read the shapes as a batch. Sequence-first models have theirs on axis 1."""
    inputs, outputs = rerun.call.inputs(), rerun.call.outputs()
    source = next((n for n, value in enumerate(inputs) if len(value.layout.shape) > 1), None)
    result = next((n for n, value in enumerate(outputs) if "float" in value.layout.dtype and value.layout.shape), None)
    if source is None or result is None or inputs[source].layout.kind or outputs[result].layout.kind:
        raise Refusal("it needs an input and a float output that each have a row for every sample")
    if not outputs[result].finite():
        raise Refusal("the output holds a NaN or Inf")
    given, made = inputs[source].layout.shape, outputs[result].layout.shape
    if given[0] != made[0]:
        raise Refusal("the output does not have a row for every row of the input")
    may_be_sequence = len(given) > 2 or not inputs[source].layout.floating
    axes = [axis for axis in (1, 0) if may_be_sequence and made[axis : axis + 1] == given[1:2]]
    if given[0] < 2 or (axes and given[1] == 1 and (len(given) <= 3 or len(made) > 2)):
        raise Refusal("it needs a batch of at least two samples")
    others = [BatchGuess(rerun, source, result, 1, axis, given[1], given[1] // 2) for axis in axes if given[1] > 1]
    # The middle sample has others on both sides, for a recurrence in either direction.
    return [BatchGuess(rerun, source, result, 0, 0, given[0], given[0] // 2), *others]
