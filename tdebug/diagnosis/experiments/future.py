"""Tests whether a scored position depends on later ones, by changing only those.

The model keeps its mode and its random state, so dropout repeats itself, and a BatchNorm over time still shows.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tdebug.diagnosis.analysis.axes import class_axis
from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, MOVES, Op
from tdebug.diagnosis.analysis.ops import data_operands, is_op
from tdebug.diagnosis.analysis.shifts import Shift, shifts
from tdebug.diagnosis.experiments.crossing import largest_change
from tdebug.diagnosis.experiments.regions import RegionLog, first_change
from tdebug.diagnosis.experiments.rerun import Rerun, call_module, quietly
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call
from tdebug.recording.structure import rebuild, tensors_in

CLASS_LIMIT = 64  # How many classes' scores are compared.


@dataclass
class FutureLeak:
    shift: Shift
    position: int
    change: float
    culprit: Call | None


def find_future_leak(index: DataflowIndex, rerun: Rerun) -> FutureLeak | None:
    for candidates in shifts(index, rerun.call):
        # A decoder may rightly read all of a source that happens to equal its target.
        leaks = [_Probe(index, rerun, shift).leak() for shift in candidates]
        if all(leaks):
            return leaks[0]
    return None


class _LossInput(TorchFunctionMode):
    """Takes the scores from a loss that the model works out itself."""

    def __init__(self, name: str, skip: int, take: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._name, self._skip, self._take = name, skip, take

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == self._name:
            self._skip -= 1
            if self._skip == -1:
                self._take(tensors_in((args, kwargs))[0])
        return func(*args, **(kwargs or {}))


class _Probe:
    def __init__(self, index: DataflowIndex, rerun: Rerun, shift: Shift) -> None:
        self._index, self._rerun, self._shift = index, rerun, shift
        self._is_inside = index.root_of[shift.loss.id] is rerun.call
        self._output, self._moves = (0, []) if self._is_inside else self._way_to_loss()

    def _way_to_loss(self) -> tuple[int, list[Call]]:
        """Which of the root's outputs becomes the scores, and the ops that rearrange it."""
        value, outputs, moves = self._shift.scores, self._rerun.call.outputs(), list[Call]()
        while value not in outputs:
            op = self._index.recording.get(value.producer)
            sources = data_operands(op) if op and op.id > self._rerun.call.id else []
            same = [each for each in sources if each.layout.shape == value.layout.shape]
            if op and is_op(op, MOVES) and len(op.inputs()) == 1 and op.outputs() == [value]:
                value, moves = sources[0], [op, *moves]
            elif same and is_op(op, ELEMENTWISE | Op.SOFTMAX):
                value = max(same, key=lambda each: each.edge is not None)
            else:
                raise Refusal("the model's output could not be followed to the loss")
        return outputs.index(value), moves

    def leak(self) -> FutureLeak | None:
        shift, length = self._shift, self._shift.input.layout.shape[self._shift.axis]
        counts = shift.scored.movedim(shift.axis, 0).reshape(shift.scored.shape[shift.axis], -1).any(1)
        usable = [at for at in counts.nonzero().flatten().tolist() if at + shift.steps < length]
        before = self._scores(None)
        # Two neighbours, as a window of two positions leaks only from one of them.
        for position in usable[max(0, len(usable) // 2 - 1) :][:2]:
            seen = self._up_to(position)
            if change := largest_change(before[seen], self._scores(position)[seen]):
                if largest_change(before[seen], self._scores(None)[seen]):
                    raise Refusal("the model gives another result each time, even from the same random state")
                logs = [RegionLog(self._index, self._rerun.call, length, slice(position + 1), None) for _ in range(2)]
                self._scores(None, logs[0])
                self._scores(position, logs[1])
                culprit = first_change(self._index, logs[0], logs[1], self._index.feeding(shift.scores))
                return FutureLeak(shift, position, change, culprit)
        return None

    def _up_to(self, position: int) -> Tensor:
        seen = self._shift.scored.clone()
        seen.movedim(self._shift.axis, 0)[position + 1 :] = False
        return seen.flatten()

    def _edited(self, given: Tensor, position: int) -> Tensor:
        """Only what is a target changes, so prompts and padding stay. It changes to other targets, which are valid."""
        shift = self._shift
        later = given.movedim(shift.axis, 0)[position + shift.steps :]
        targets = shift.scored.movedim(shift.axis, 0)[position:][: len(later)].to(given.device)
        later = later[: len(targets)]
        pool = given.movedim(shift.axis, 0)[shift.steps :][: shift.scored.shape[shift.axis]]
        pool = pool[shift.scored.movedim(shift.axis, 0)[: len(pool)].to(given.device)]
        low, high = pool.min(), pool.max()
        other = low + high - later if given.is_floating_point() else torch.where(later == low, high, low)
        later.copy_(torch.where(targets, other, later))
        return given

    def _scores(self, position: int | None, log: RegionLog | None = None) -> Tensor:
        """A row for each element of the target."""
        shift, root, taken = self._shift, self._rerun.call, list[Tensor]()
        inputs = self._rerun.inputs()
        chosen = tensors_in(inputs)[root.inputs().index(shift.input)]
        if position is not None:
            inputs = rebuild(inputs, lambda tensor: self._edited(tensor, position) if tensor is chosen else tensor)
        earlier = sum(op.name == shift.loss.name and root.id < op.id < shift.loss.id for op in self._index.ops)
        catcher = _LossInput(shift.loss.name, earlier, lambda scores: taken.append(self._rows(scores)))
        with quietly(self._rerun) as module, torch.no_grad(), catcher if self._is_inside and not log else nullcontext():
            output = call_module(module, inputs, log or nullcontext())
        if log is not None:
            return torch.empty(0)
        if not self._is_inside:
            scores = tensors_in(output)[self._output]
            for op in self._moves:
                member = getattr(scores.contiguous() if is_op(op, Op.VIEW_ONLY) else scores, op.name)
                scores = member(*op.args[1:], **(op.kwargs or {})) if callable(member) else member
            taken.append(self._rows(scores))
        if not taken:
            raise Refusal("the model did not work out its loss when it was called again")
        return taken[0]

    def _rows(self, scores: Tensor) -> Tensor:
        shift = self._shift
        if tuple(scores.shape) != shift.scores.layout.shape:
            raise Refusal("the model returned other shapes when it was called again")
        if scores.numel() > shift.scored.numel():
            scores = scores.movedim(class_axis(shift.loss) or 0, -1)
            scores = scores[..., :: max(1, scores.shape[-1] // CLASS_LIMIT)]
        return scores.detach().reshape(shift.scored.numel(), -1).to("cpu", copy=True)
