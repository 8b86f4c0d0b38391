"""What one call of a pair did itself. The work of its unpaired children counts as its own."""

import math
import re
from collections.abc import Iterator

from tdebug.diff.side import Side
from tdebug.recording.gradients import parameters_read
from tdebug.recording.log import Call
from tdebug.tensors import devices

_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous", "cpu", "cuda"}
_MATMULS = re.compile(r"^(bi)?linear$|matmul|multi_dot|^(add|b|addb|badd)?mm_?$|einsum|tensordot|inner|cdist|attention")
_CONVOLUTIONS = re.compile(r"conv")
_RECURRENT = re.compile(r"lstm|gru|rnn")


class OwnWork:
    def __init__(self, side: Side, call: Call | None, paired_children: set[int]) -> None:
        """With no call, it is what ran outside the root calls, such as the loss."""
        self.side, self.recording, self.call = side, side.recording, call
        inside = list(self._unpaired((call.children or []) if call else self.recording.top_level, paired_children))
        self.calls = [call, *inside] if call else inside
        self.ops = [op for op in inside if op.kind == "op"]
        self.computations = [op for op in self.ops if op.name not in _CASTS]
        nodes = (name for each in self.calls for name in side.node_names.get(each.id, ()))
        self.nodes = [name for name in nodes if name != "ToCopyBackward0"]
        touched = [*self.calls, *(self.recording.calls[child] for child in paired_children)]
        self.values = [value for each in touched for value in (*each.inputs(), *each.outputs())]
        self.formats = {(value.layout.dtype, value.layout.device.partition(":")[0]) for value in self.values}
        self.has_unrecorded_ops = any(each.opaque and each.kind == "module" and each.leaf for each in self.calls)

    def _unpaired(self, numbers: list[int], paired: set[int]) -> Iterator[Call]:
        for call in (self.recording.calls[number] for number in numbers if number not in paired):
            if call.kind != "aten" and call.repeat is None:
                yield call
                yield from self._unpaired(call.children or [], paired)

    @property
    def class_name(self) -> str:
        return self.call.module.classes[0] if self.call and self.call.module else ""

    @property
    def settings(self) -> str:
        settings = self.call.module.settings if self.call and self.call.module else ""
        return settings.replace("inplace=True", "").replace("inplace=False", "").strip(", ")

    def weight_names(self) -> list[str]:
        modules = (call for call in self.calls if call.kind == "module")
        return [value.name for call in modules for value in parameters_read(self.recording, call).values()]

    def may_use_tf32(self) -> bool:
        backends = [backend for dtype, backend in self.formats if dtype in ("float32", "complex64")]
        hidden = self.has_unrecorded_ops or any(call.incomplete for call in self.calls)
        names = {op.name for op in self.ops}
        for kind, pattern in (("matmul", _MATMULS), ("convolution", _CONVOLUTIONS), ("recurrent", _RECURRENT)):
            allowed = any(devices.uses_tf32(self.side.tf32, backend, kind) for backend in backends)
            if allowed and (hidden or any(map(pattern.search, names))):
                return True
        return False

    def first_overflow(self) -> Call | None:
        """The first op that makes a NaN or Inf out of finite numbers."""
        for op in self.ops:
            given_finite = all(map(math.isfinite, float_arguments(op)))
            if given_finite and not all(v.finite() for v in op.outputs()) and all(v.finite() for v in op.inputs()):
                return op
        return None


def float_arguments(op: Call) -> list[float]:
    return [part for part in (*op.args, *(op.kwargs or {}).values()) if type(part) is float]
