"""Tests whether the shortest sample's result depends on its padding, in eval mode.

Padding that holds one value is cut off, as the model may rely on that value. Any other is given other values.
"""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.analysis.paddings import Padding, is_filled, paddings
from tdebug.diagnosis.analysis.roles import BATCH, POSITION
from tdebug.diagnosis.experiments.crossing import largest_change, thinned
from tdebug.diagnosis.experiments.regions import RegionLog, first_change
from tdebug.diagnosis.experiments.rerun import ModelRaised, Rerun, call_module, evaluating
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call
from tdebug.recording.structure import rebuild, tensors_in

RESULT_LIMIT = 1 << 20  # Elements that are compared.


@dataclass
class PaddingLeak:
    row: int
    padded: int
    trimmed: bool
    change: float
    evidence: str
    is_told: bool  # Whether the model reads a mask or lengths.
    culprit: Call | None


def find_padding_leak(index: DataflowIndex, rerun: Rerun) -> PaddingLeak | None:
    found = paddings(index, rerun.call)
    for shape in dict.fromkeys(padding.real.shape for padding in found):
        if leak := _Probe(index, rerun, [padding for padding in found if padding.real.shape == shape]).leak():
            return leak
    return None


class _Probe:
    def __init__(self, index: DataflowIndex, rerun: Rerun, found: list[Padding]) -> None:
        self._index, self._rerun, self._found = index, rerun, found
        real = torch.stack([padding.real for padding in found]).any(0)  # Two sequences may have the same width.
        self._row, self._width = int(real.sum(1).argmin()), real.shape[1]
        self._padded, length = ~real[self._row], int(real[self._row].sum())
        self._positions = slice(-length, None) if found[0].is_on_left else slice(length)
        self._shape, self._length = real.shape, length
        self._trims = is_filled(found[0].data.read().cpu(), ~found[0].real)

    def leak(self) -> PaddingLeak | None:
        root, padding = self._rerun.call, self._found[0]
        output = next((n for n, v in enumerate(root.outputs()) if v.layout.floating and self._region(n)), None)
        # With padding on the left, cutting it off moves every position.
        if (
            output is None
            or not self._padded.any()
            or (self._trims and (padding.is_on_left or self._has_other_sequence()))
        ):
            return None
        before = self._result(output, edited=False)
        try:
            after = self._result(output, edited=True)
        except ModelRaised:
            if self._trims:  # It takes only one width.
                return None
            raise
        if after.shape != before.shape or not (change := largest_change(before, after)):
            return None
        logs = [RegionLog(self._index, root, self._width, self._positions, self._row) for _ in range(2)]
        if largest_change(before, self._result(output, edited=False)):
            raise Refusal("the model gives another result each time, even in eval mode")
        self._result(output, False, logs[0])
        self._result(output, True, logs[1])
        culprit = first_change(self._index, logs[0], logs[1], self._index.feeding(root.outputs()[output]))
        is_told = any(each.source is not each.data and self._index.users.get(each.source.id) for each in self._found)
        padded = self._width - self._length
        return PaddingLeak(self._row, padded, self._trims, change, padding.evidence, is_told, culprit)

    def _region(self, output: int) -> tuple[slice | int, ...]:
        """The sample's real positions in an output. Empty if it is not known where they are."""
        value, roles = self._rerun.call.outputs()[output], self._index.roles
        shape = value.layout.shape
        if value.layout.kind or shape[:1] != self._shape[:1] or roles.role(value, 0) not in (BATCH, ""):
            return ()
        region: list[slice | int] = [self._row]
        for axis, label in enumerate(roles.labels(value)[1:], 1):
            names = {roles.role_of(factor) for factor in label}
            if shape[axis] == self._width and names <= {POSITION, ""}:
                region.append(self._positions)
            elif POSITION in names and shape[axis] > 1 and self._is_own(label[0].origin):
                return ()  # It is strided or flattened.
            else:
                region.append(slice(None))
        return tuple(region)

    def _is_own(self, origin: int) -> bool:
        return any(origin == self._index.roles.origin(each.data, 1) for each in self._found)

    def _has_other_sequence(self) -> bool:
        """An input of the same width, which may have real data where this one is padded."""
        known = {value for each in self._found for value in (each.source, each.data)}
        others = (value for value in self._rerun.call.inputs() if value not in known)
        alike = [value for value in others if value.layout.shape[:2] == self._shape]
        return any(
            value.missing() or not _is_constant(value.read()[self._row, self._positions.stop :]) for value in alike
        )

    def _result(self, output: int, edited: bool, log: RegionLog | None = None) -> Tensor:
        inputs, values = self._rerun.inputs(), iter(self._rerun.call.inputs())
        lengths = [each.source for each in self._found if len(each.source.layout.shape) == 1]

        def edit(tensor: Tensor) -> Tensor:
            value = next(values)
            if self._trims and tensor.shape[:2] == self._shape:
                return tensor[:, self._positions].contiguous()
            if self._trims and value in lengths:
                return tensor.clamp(max=self._length)
            if not self._trims and value is self._found[0].data:
                padded, row = self._padded.to(tensor.device), tensor[self._row]
                first, last = row[~padded][0], row[~padded][-1]
                row[padded] = torch.where(row[padded] == first, last, first)
            return tensor

        with evaluating(self._rerun) as module:
            result = call_module(module, rebuild(inputs, edit) if edited else inputs, log or nullcontext())
        outputs = tensors_in(result)[output:]
        if not outputs or outputs[0].dim() != len(self._region(output)):
            raise Refusal("the model returned other shapes when it was called again")
        return thinned(outputs[0].detach()[self._region(output)], RESULT_LIMIT).to("cpu", copy=True)


def _is_constant(tensor: Tensor) -> bool:
    return bool((tensor == tensor.flatten()[0]).all())
