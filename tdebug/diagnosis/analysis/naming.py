"""Which axes of a tensor are the tokens or the classes, and what each of their places is called."""

from collections.abc import Callable, Sequence

from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import is_op
from tdebug.diagnosis.analysis.reading import read
from tdebug.diagnosis.analysis.roles import BATCH, AxisRoles
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

LARGE = 256  # An axis of as many classes as this is taken for them by its size alone.
Namer = Callable[[int], str]


def token_inputs(root: Call) -> list[Value]:
    """A mask or segment ids hold only 0 and 1, and labels may hold -100."""
    found: list[Value] = []
    for value in dict.fromkeys(root.inputs()):
        if (
            value.layout.dtype in ("int64", "int32")
            and len(value.layout.shape) in (1, 2)
            and (stats := value.summary())
        ):
            is_start = value.layout.shape[-1] == 1 and not any(
                each.layout.shape == value.layout.shape for each in found
            )
            found += [value] * ((stats.min or 0) >= 0 and ((stats.max or 0) > 1 or is_start))
    return found


def logits_of(call: Call) -> Value | None:
    named = call.result.get("logits") if isinstance(call.result, dict) else None
    floats = (value for value in call.outputs() if value.layout.floating and value.layout.shape)
    return named if isinstance(named, Value) else next(floats, None)


def class_axis_of(shape: Sequence[int]) -> int:
    return 1 if len(shape) > 3 else len(shape) - 1


class Naming:
    """For the tensors of one root call."""

    def __init__(self, recording: Recording, roles: AxisRoles, root: Call | None) -> None:
        self._recording, self._labels, self._roles, self._root = recording, recording.labels, roles, root
        self._inputs = token_inputs(root) if root and (self._labels.has_tokens or self._classes_are_tokens()) else []

    def _classes_are_tokens(self) -> bool:
        tables = (value for model in self._recording.models for value in model.parameters.values())
        logits = logits_of(self._root) if self._root and self._root.done else None
        count = len(self._labels.given)
        is_predicted = logits is None or (len(logits.layout.shape) > 2 and logits.layout.shape[-1] == count)
        return (
            bool(count)
            and is_predicted
            and next((v.layout.shape[0] for v in tables if len(v.layout.shape) == 2), 0) == count
        )

    def tokens(self, row: int = 0) -> list[str]:
        """Of the root's first input."""
        return self._words(self._inputs[0], row) if self._inputs else []

    def _words(self, ids: Value, row: int) -> list[str]:
        tensor = read(ids)
        if tensor is None or (tensor.dim() == 2 and row >= len(tensor)):
            return []
        return [self._labels.token(number) for number in (tensor[row] if tensor.dim() == 2 else tensor).tolist()]

    def namer(self, value: Value, axis: int | None, index: Sequence[int]) -> Namer | None:
        """`index` says which sample is shown."""
        if axis is None or value.layout.kind or not 0 <= axis < len(value.layout.shape):
            return None
        words = self._tokens_along(value, axis, index)
        return words.__getitem__ if words else self.classes_along(value, axis)

    def classes_along(self, value: Value, axis: int) -> Namer | None:
        size, logits = value.layout.shape[axis], logits_of(self._root) if self._root and self._root.done else None
        is_known = size >= LARGE and (value.producer is None or self._is_from_last_layer(value))
        if logits is not None and size == logits.layout.shape[own := class_axis_of(logits.layout.shape)]:
            origin = self._roles.origin(logits, own)
            is_known |= (value is logits and axis == own) or (origin != 0 and origin == self._roles.origin(value, axis))
        return self.classes(size) if is_known else None

    def _is_from_last_layer(self, value: Value) -> bool:
        """Before the root has returned, only a vocabulary is large enough to tell."""
        maker = self._recording.get(value.producer)
        return is_op(maker, Op.LINEAR | Op.SOFTMAX) and self._labels.token_count > 16 * LARGE

    def classes(self, size: int) -> Namer | None:
        labels = self._labels
        if size == len(labels.classes):
            return labels.classes.__getitem__
        return labels.token if labels.is_vocabulary(size) else None

    def _tokens_along(self, value: Value, axis: int, index: Sequence[int]) -> list[str]:
        roles, shape = self._roles, value.layout.shape
        if not self._inputs or self._root is None:
            return []
        batch = next((each for each in range(len(shape)) if roles.role(value, each) == BATCH), None)
        origin, first = roles.origin(value, axis), self._inputs[0]
        ids = next((each for each in self._inputs if origin and roles.origin(each, -1) == origin), None)
        is_whole = value in self._root.outputs() and shape[:2] == first.layout.shape
        if ids is None and not origin and is_whole and axis == 1:
            ids, batch = first, 0
        elif ids is None and shape[axis] == 1 and axis == len(shape) - 2 > 1:  # One step of decoding.
            ids = next((each for each in self._inputs if each.layout.shape[-1] == 1), None)
        if batch is None and len(first.layout.shape) == 2 and first.layout.shape[0] > 1:
            return []
        row = index[batch] if batch is not None and batch < len(index) else 0
        if ids is not None and ids.layout.shape[-1] == shape[axis]:
            return self._words(ids, row)
        return self._with_earlier(origin, shape[axis], row) if origin in roles.input_axis else []

    def _with_earlier(self, origin: int, size: int, row: int) -> list[str]:
        """Along a key-value cache, the tokens of the calls before this one come first."""
        assert self._root is not None
        calls = (self._recording.calls[each] for each in reversed(self._recording.top_level) if each <= self._root.id)
        found: list[Value] = []
        for root in (call for call in calls if call.kind == "module" and call.module is self._root.module):
            found[:0] = token_inputs(root)[:1]
            if (total := sum(each.layout.shape[-1] for each in found)) >= size:
                is_cache = total == size and any(self._roles.origin(each, -1) == origin for each in found)
                words = [word for each in found for word in self._words(each, row)] if is_cache else []
                return words if len(words) == size else []
        return []
