"""Finds a loss whose target is one of the root's inputs, shifted along an axis."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import argument, is_op, tensor_argument
from tdebug.diagnosis.analysis.reading import read
from tdebug.recording.log import Call
from tdebug.recording.values import Value

STEP_LIMIT = 32
ELEMENT_LIMIT = 1 << 22
LEAST_EVIDENCE = 6  # Elements that must agree.


@dataclass
class Shift:
    loss: Call
    scores: Value
    input: Value
    axis: int  # Of the input.
    steps: int
    scored: Tensor  # Which elements of the target count, in the input's layout.


def shifts(index: DataflowIndex, root: Call) -> Iterator[list[Shift]]:
    """For each loss, the inputs that both feed its scores and hold its target."""
    for loss in (op for op in index.ops if is_op(op, Op.LOSS) and op.outputs()):
        scores, target = tensor_argument(loss, "input"), tensor_argument(loss, "target")
        if scores is None or target is None or target.layout.numel > ELEMENT_LIMIT:
            continue
        if is_op(loss, Op.PAIRED) and scores.layout.shape != target.layout.shape:
            continue
        alike = [
            v for v in root.inputs() if v.layout.floating == target.layout.floating and v.layout.numel <= ELEMENT_LIMIT
        ]
        if not alike or (wanted := read(target)) is None:
            continue
        feeding = index.feeding(scores)
        used = [value for value in alike if any(user.id in feeding for user in index.users.get(value.id, ()))]
        if found := [shift for value in dict.fromkeys(used) if (shift := _shift(index, loss, scores, value, wanted))]:
            yield found


def _shift(index: DataflowIndex, loss: Call, scores: Value, value: Value, target: Tensor) -> Shift | None:
    if (given := read(value)) is None or not given.numel() or given.dtype == torch.bool:
        return None
    given, target = given.cpu(), target.cpu()
    ignored = argument(loss, "ignore_index", -100) if is_op(loss, Op.CLASS_LOSS) else None
    # Sliding windows are shifted along the batch too, so axis 0 counts only where some op runs along it.
    first_runs = given.dim() == 1 or index.roles.origin(value, 0) in index.roles.sequences
    for axis in [*range(1, given.dim()), *[0] * first_runs]:
        length = given.shape[axis]
        scored_length, rest = divmod(target.numel(), given.numel() // length)
        if rest or not 2 <= scored_length <= length:
            continue
        wanted = target.reshape(*given.shape[:axis], scored_length, *given.shape[axis + 1 :])
        scored = torch.ones_like(wanted, dtype=torch.bool) if ignored is None else wanted != ignored
        rows = [each.movedim(axis, -1).reshape(-1, each.shape[axis]) for each in (given, wanted, scored)]
        # A few rows rule out most shifts. With no shift at all, the model is to copy or fill in its input.
        for steps in range(min(STEP_LIMIT, length - 1) + 1):
            if _agree([each[:4] for each in rows], steps, 0) and _agree(rows, steps, LEAST_EVIDENCE):
                if not steps:
                    break
                return Shift(loss, scores, value, axis, steps, scored)
    return None


def _agree(rows: list[Tensor], steps: int, least: int) -> bool:
    given, wanted, scored = rows
    overlap = min(wanted.shape[1], given.shape[1] - steps)
    counted = scored[:, :overlap]
    later, expected = given[:, steps : steps + overlap][counted], wanted[:, :overlap][counted]
    is_varied = not least or (len(later) >= least and bool((later != later[0]).any()))
    return is_varied and bool((later == expected).all())
