"""What becomes of each op's result, and which op cuts each parameter off from the loss."""

import math
from collections import defaultdict
from enum import IntFlag, auto

from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import argument, is_op, operands
from tdebug.recording.log import Call
from tdebug.recording.values import Value


class Fate(IntFlag):
    """What happens downstream of a tensor."""

    COUNTS = auto()  # It reaches the loss; with no loss, an output.
    CONTINUOUS = auto()  # It counts by a path of floats alone, and not only through indices or a mask.
    RETURNED = auto()  # It reaches an output.
    PREDICTS = auto()  # It reaches an output that has a gradient and is no scalar.
    TRAINS = auto()  # It goes through a layer that is being trained.
    JOINS = auto()  # It is added or joined to something that has a gradient.
    COMPARED = auto()  # The layer that it enters also takes other data, as a discriminator does.
    LOGGED = auto()  # It leaves torch, and is not seen to come back.


_NONE = Fate(0)
_END = Fate.COUNTS | Fate.CONTINUOUS


class Downstream:
    """One sweep from the results backwards. Ops are keyed by id, as a write through a view has no value of its own."""

    def __init__(self, index: DataflowIndex) -> None:
        self._index = index
        self.fate: dict[int | None, Fate] = defaultdict(lambda: _NONE)
        self.cut_fate: dict[int | None, Fate] = defaultdict(lambda: _NONE)  # Of its results that have no gradient.
        self.cut_of: dict[tuple[str, int], Call] = {}  # By the name and storage of a parameter.
        self.rewrapped: set[int] = set()  # Ops that read a new leaf in an older result's memory.
        self._aliases: dict[int, Call] = {}
        self._cut_after: dict[int | None, Call] = {}
        # Tensors and numbers that came from outside torch, by root and by module call.
        self._foreign: dict[int | None, Fate] = defaultdict(lambda: _NONE)
        self._numbers: dict[int | None, Fate] = defaultdict(lambda: _NONE)
        self._given = {value.id for root in index.roots for value in root.inputs()}
        for root in index.roots:
            for value in root.outputs():
                predicts = Fate.PREDICTS if value.edge and value.layout.numel > 1 else _NONE
                self._reach(root, value, Fate.RETURNED | predicts | (_NONE if index.losses else _END))
        for loss in index.losses:
            self._reach(None, loss, _END)
        for op in reversed(index.ops):
            self._visit(op)

    def _region(self, call: Call | None) -> int | None:
        root = self._index.root_of[call.id] if call else None
        return root.id if root and root.kind == "module" else None

    def _reach(self, reader: Call | None, value: Value, fate: Fate) -> None:
        if not value.layout.floating:
            fate &= ~Fate.CONTINUOUS
        if value.producer is not None:
            self.fate[value.producer] |= fate
            if value.edge is None or self._index.is_leaf(value):
                self.cut_fate[value.producer] |= fate
        elif not value.name and value.id not in self._given:
            self._foreign[self._region(reader)] |= fate
            if reader is not None and reader.kind == "op" and value.storage:
                self._aliases[value.storage] = reader

    def _visit(self, op: Call) -> None:
        if is_op(op, Op.ESCAPE):
            numbers = _NONE if is_op(op, Op.TO_ARRAY) else self._numbers[op.parent]
            self.fate[op.id] = self.cut_fate[op.id] = self._foreign[self._region(op)] | numbers or Fate.LOGGED
        if self._aliases and not self.fate[op.id]:
            self._find_rewrapping(op)
        fate = self.fate[op.id]
        if not fate:
            return
        read = operands(op) if op.kind == "op" else self._index.reads[op.id]
        if is_op(op, Op.FROM_DATA) and not any(value is argument(op, "data") for value in read):
            self._foreign[self._region(op)] |= fate
        if is_op(op, Op.STOP | Op.FLAT):
            self.cut_fate[op.id] = fate
        cut = self._cut_at_or_after(op)
        added = self._meeting(op, read) if Fate.COUNTS in fate else _NONE
        if any(isinstance(part, float) for part in op.args):
            self._numbers[op.parent] |= fate | added
        for value in read:
            self._reach(op, value, fate if value.edge else fate | added)
            if value.edge and cut is not None:
                self._note_cut(value, cut)

    def _find_rewrapping(self, op: Call) -> None:
        for value in op.outputs():
            if value.edge and (reader := self._aliases.get(value.storage)) and Fate.COUNTS in self.fate[reader.id]:
                self.rewrapped.add(reader.id)
                self.fate[op.id] = self.cut_fate[reader.id] = self.fate[reader.id] | Fate.TRAINS
                self._cut_after[op.id] = reader

    def _cut_at_or_after(self, op: Call) -> Call | None:
        own = op if Fate.COUNTS in self.cut_fate[op.id] and op.id not in self.rewrapped else None
        later = self._cut_after.get(op.id)
        if later is None or is_op(op, Op.STOP):
            return own
        return later if own is None else _likelier(later, own)

    def _note_cut(self, value: Value, cut: Call) -> None:
        if value.name:
            key = value.name, value.storage
            self.cut_of[key] = _likelier(cut, self.cut_of.get(key, cut))
        elif value.producer is not None:
            self._cut_after[value.producer] = _likelier(self._cut_after.get(value.producer, cut), cut)

    def _meeting(self, op: Call, read: list[Value]) -> Fate:
        """What it means for an operand with no gradient to enter this op."""
        for value in read:
            if (weight := self._index.weight(op, value)) and weight.gradient is not None:
                return Fate.TRAINS | (Fate.COMPARED if self._takes_given_data(value) else _NONE)
        if is_op(op, Op.JOIN) and argument(op, "dim", 0) == 0 and any(v.id in self._given for v in read):
            return Fate.COMPARED
        return Fate.JOINS if is_op(op, Op.ADD | Op.JOIN) and any(value.edge for value in read) else _NONE

    def _takes_given_data(self, weight: Value) -> bool:
        """Whether a layer that is called a few times is once called on data that no parameter has touched."""
        users = self._index.users[weight.id]
        return 1 < len(users) <= 4 and any(self._is_data(user.inputs()[0]) for user in users if user.inputs())

    def _is_data(self, value: Value, depth: int = 4) -> bool:
        producer = self._index.recording.get(value.producer)
        if producer is None or not depth:
            return producer is None and not value.name
        return bool(operands(producer)) and all(self._is_data(source, depth - 1) for source in operands(producer))


def _likelier(first: Call, second: Call) -> Call:
    """Of two ops that pass no gradient, the one to blame. In a tie it is the first."""
    return max(first, second, key=_blame)


def _blame(cut: Call) -> int:
    """A test for Inf or NaN only guards other code, and a comparison often does."""
    against_inf = any(isinstance(part, float) and math.isinf(part) for part in cut.args)
    if is_op(cut, Op.FINITE_TEST) or (is_op(cut, Op.COMPARISON) and against_inf):
        return 0
    return 1 if is_op(cut, Op.COMPARISON) else 2
