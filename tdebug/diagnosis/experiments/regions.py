"""Finds the first op at which a change to one part of the input reaches a part that it should not."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, MOVES, Op
from tdebug.diagnosis.analysis.ops import is_op
from tdebug.diagnosis.analysis.roles import BATCH, POSITION
from tdebug.diagnosis.experiments.crossing import RepeatedOps, largest_change, thinned
from tdebug.recording.log import Call
from tdebug.recording.structure import tensors_in
from tdebug.tensors.layout import is_ordinary

_MIXES = Op.CONVOLUTION | Op.POOL | Op.REDUCTION | Op.RECURRENT | Op.ATTENTION | Op.NORM | Op.SOFTMAX | Op.SCAN


class RegionLog(RepeatedOps):
    """Keeps the same region of each op's result: some positions, and perhaps only one sample."""

    def __init__(self, index: DataflowIndex, root: Call, length: int, positions: slice, row: int | None) -> None:
        super().__init__(index, root)
        self._roles, self._length, self._positions, self._row = index.roles, length, positions, row
        self.regions: dict[int, Tensor] = {}  # By the op's id.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result)[:1]:
            call = self.find(getattr(func, "__name__", ""))
            is_float = is_ordinary(tensor) and tensor.is_floating_point()
            if call and is_float and (region := self._region(call, tensor)) is not None:
                self.regions[call.id] = thinned(region, self.share).to("cpu", copy=True)
        return result

    def _region(self, call: Call, tensor: Tensor) -> Tensor | None:
        """None if it is not known where in the result the region lies."""
        value = next(iter(call.outputs()), None)
        if value is None or len(value.layout.shape) != tensor.dim():
            return None
        index, found = [], set()
        for label, size in zip(self._roles.labels(value), value.layout.shape):
            roles = {self._roles.role_of(factor) for factor in label}
            if len(label) == 1 and size == self._length and roles <= {POSITION, ""}:
                index.append(self._positions)
            elif POSITION in roles or (BATCH in roles and self._row is not None and len(label) > 1):
                return None
            elif BATCH in roles and self._row is not None:
                index.append(slice(self._row, self._row + 1))
            else:
                index.append(slice(None))
            found |= roles
        return tensor[tuple(index)] if (POSITION if self._row is None else BATCH) in found else None


def first_change(index: DataflowIndex, before: RegionLog, after: RegionLog, relevant: set[int | None]) -> Call | None:
    for number, old in before.regions.items():
        new, op = after.regions.get(number), index.recording.calls[number]
        is_relevant = (number in relevant or op.kind != "op") and old.numel()
        if is_relevant and new is not None and new.shape == old.shape and largest_change(old, new):
            return _mixer(index, op, before.regions.keys() & after.regions.keys()) or op
    return None


def _mixer(index: DataflowIndex, op: Call, judged: set[int]) -> Call | None:
    """An op that mixes nothing only passes on what came from one whose result could not be judged."""
    waiting = [op] if is_op(op, ELEMENTWISE | MOVES | Op.LINEAR) else []
    for each in waiting:
        for maker in (index.recording.get(value.producer) for value in each.inputs()):
            if maker and maker.id < each.id and maker.id not in judged and maker not in waiting:
                if is_op(maker, _MIXES | Op.PRODUCT) and any(value.edge for value in maker.inputs()):
                    return maker
                waiting.append(maker)
    return None
