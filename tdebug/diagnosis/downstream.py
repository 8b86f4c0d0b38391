"""What becomes of each op's result, and which op cuts each parameter off from the loss."""

from collections import defaultdict
from enum import IntFlag, auto

from tdebug.diagnosis.dataflow import ESCAPES, argument, names, operands, verb
from tdebug.diagnosis.survey import Survey
from tdebug.recording.log import Call
from tdebug.recording.values import Value

STOPS = names("detach data")
FLAT = names("round floor ceil trunc sign sgn normal bernoulli poisson")
_JOINS = names("add cat stack")


class Fate(IntFlag):
    """What happens downstream of a tensor."""

    COUNTS = auto()  # It reaches the loss; with no loss, an output.
    RETURNED = auto()  # It reaches an output.
    PREDICTS = auto()  # It reaches an output that has a gradient and is no scalar.
    TRAINS = auto()  # It goes through a layer that is being trained.
    JOINS = auto()  # It is added or joined to something that has a gradient.
    COMPARED = auto()  # The layer that it enters also takes other data, as a discriminator does.
    LOGGED = auto()  # It leaves torch, and is not seen to come back.


_NONE = Fate(0)


class Downstream:
    """One sweep from the results backwards. Ops are keyed by id, as a write through a view has no value of its own."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self.fate: dict[int | None, Fate] = defaultdict(lambda: _NONE)
        self.cut_fate: dict[int | None, Fate] = defaultdict(lambda: _NONE)  # Of its results that have no gradient.
        self.cut_of: dict[str, Call] = {}  # By the name of a parameter.
        self.rewrapped: set[int] = set()  # Ops that read a new leaf in an older result's memory.
        self._aliases: dict[int, Call] = {}
        self._cut_after: dict[int | None, Call] = {}
        # Tensors and numbers that came from outside torch, by root and by module call.
        self._foreign: dict[int | None, Fate] = defaultdict(lambda: _NONE)
        self._numbers: dict[int | None, Fate] = defaultdict(lambda: _NONE)
        self._given = {value.id for root in survey.roots for value in root.inputs()}
        for root in survey.roots:
            for value in root.outputs():
                predicts = Fate.PREDICTS if value.edge and value.layout.numel > 1 else _NONE
                self._reach(root, value, Fate.RETURNED | predicts | (_NONE if survey.losses else Fate.COUNTS))
        for loss in survey.losses:
            self._reach(None, loss, Fate.COUNTS)
        for op in reversed(survey.ops):
            self._visit(op)

    def _region(self, call: Call | None) -> int | None:
        root = self._survey.root_of[call.id] if call else None
        return root.id if root and root.kind == "module" else None

    def _reach(self, reader: Call | None, value: Value, fate: Fate) -> None:
        if value.producer is not None:
            self.fate[value.producer] |= fate
            if value.edge is None or self._survey.is_leaf(value):
                self.cut_fate[value.producer] |= fate
        elif not value.name and value.id not in self._given:
            self._foreign[self._region(reader)] |= fate
            if reader is not None and reader.kind == "op" and value.storage:
                self._aliases[value.storage] = reader

    def _visit(self, op: Call) -> None:
        survey, name = self._survey, verb(op)
        read = operands(op) if op.kind == "op" else survey.reads[op.id]
        if op.name in ESCAPES:
            back = self._foreign[self._region(op)] | (self._numbers[op.parent] if name != "numpy" else _NONE)
            self.fate[op.id] = self.cut_fate[op.id] = back or Fate.LOGGED
        for value in op.outputs() if self._aliases and not self.fate[op.id] else ():
            if value.edge and (reader := self._aliases.get(value.storage)) and Fate.COUNTS in self.fate[reader.id]:
                self.rewrapped.add(reader.id)
                self.fate[op.id] = self.cut_fate[reader.id] = self.fate[reader.id] | Fate.TRAINS
                self._cut_after[op.id] = reader
        fate = self.fate[op.id]
        if not fate:
            return
        if name in ("tensor", "as_tensor", "asarray") and not read:
            self._foreign[self._region(op)] |= fate
        if name in STOPS or name in FLAT:
            self.cut_fate[op.id] = fate
        cut = op if Fate.COUNTS in self.cut_fate[op.id] and op.id not in self.rewrapped else None
        cut = self._cut_after.get(op.id, cut) if name not in STOPS else cut
        added = self._meeting(op, read) if Fate.COUNTS in fate else _NONE
        if any(isinstance(part, float) for part in op.args):
            self._numbers[op.parent] |= fate | added
        for value in read:
            self._reach(op, value, fate if value.edge else fate | added)
            if value.edge and cut is not None:
                if value.name:
                    self.cut_of[value.name] = cut
                elif value.producer is not None:
                    self._cut_after.setdefault(value.producer, cut)

    def _meeting(self, op: Call, read: list[Value]) -> Fate:
        """What it means for an operand with no gradient to enter this op."""
        survey = self._survey
        for value in read:
            if (weight := survey.weight(op, value)) and weight.gradient is not None:
                return Fate.TRAINS | (Fate.COMPARED if self._takes_given_data(value) else _NONE)
        if verb(op) == "cat" and argument(op, 1, "dim", 0) == 0 and any(v.id in self._given for v in read):
            return Fate.COMPARED
        return Fate.JOINS if verb(op) in _JOINS and any(value.edge for value in read) else _NONE

    def _takes_given_data(self, weight: Value) -> bool:
        """Whether a layer that is called a few times is once called on data that no parameter has touched."""
        users = self._survey.users[weight.id]
        return 1 < len(users) <= 4 and any(self._is_data(user.inputs()[0]) for user in users if user.inputs())

    def _is_data(self, value: Value, patience: int = 4) -> bool:
        maker = self._survey.recording.get(value.producer)
        if maker is None or not patience:
            return maker is None and not value.name
        return bool(operands(maker)) and all(self._is_data(source, patience - 1) for source in operands(maker))
