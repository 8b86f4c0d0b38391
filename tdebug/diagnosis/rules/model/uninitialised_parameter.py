"""uninitialised-parameter: a parameter or buffer that is read, though nothing has filled its memory.

Its elements are never looked at, as they may be anything.
"""

import ast
from collections.abc import Iterator

from torch import Tensor

from tdebug.diagnosis.analysis.dataflow import DataflowIndex, in_library
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import facts_named, operands
from tdebug.diagnosis.analysis.syntax import spans, syntax
from tdebug.diagnosis.messages import finding_at, listing, move, place
from tdebug.diagnosis.rule import Context, Needs, Rule
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import MODEL_KINDS, Finding
from tdebug.recording.log import Call, ModuleInfo, Recording
from tdebug.tensors import internals, unfilled
from tdebug.tensors.unfilled import Allocation

KIND = "uninitialised-parameter"
_OF_VALUES = ("nonfinite", "dead-", "vanishing-", "exploding-", "no-gradient", "batch-", "future-", "padding-")
_INITIALISES_ALL = {"parameters", "named_parameters", "apply", "modules", "named_modules", "children", "getattr"}


def check(context: Context) -> Iterator[Finding]:
    index, recording = context.index, context.recording
    if not context.offered_reruns:
        raise Refusal("it needs the live model")
    found: dict[Allocation, list[tuple[str, Call]]] = {}
    for rerun in {id(each.call.module): each for each in context.offered_reruns}.values():
        readers = _first_readers(index, rerun.call)
        infos = {call.path: call.module for call in index.modules if index.root_of[call.id] is rerun.call}
        for name, tensor in rerun.state():
            owner, _, attribute = name.rpartition(".")
            if name in readers and tensor.numel():
                allocation = unfilled.allocation_of(tensor) or _from_source(
                    recording, infos.get(owner), attribute, tensor
                )
                if allocation:
                    found.setdefault(allocation, []).append((name, readers[name]))
    for allocation, pairs in found.items():
        names, reader = [name for name, _ in pairs], min((reader for _, reader in pairs), key=lambda call: call.id)
        message = (
            f"Nothing has filled {listing(names)} since {allocation.op} made the memory, so {place(reader)} "
            "reads whatever was there: zeros, huge numbers or NaN, and others at the next start."
        )
        hint = "Fill it, as with nn.init.normal_ or reset_parameters(), or load it from a checkpoint."
        finding = finding_at(recording, reader, KIND, "error", message, hint)
        has_line = allocation.file and not in_library(allocation.file)
        yield move(recording, finding, allocation.file, allocation.line) if has_line else finding


RULE = Rule(KIND, check, Needs.OPS, causes=tuple(kind for kind in MODEL_KINDS if kind.startswith(_OF_VALUES)))


def _first_readers(index: DataflowIndex, root: Call) -> dict[str, Call]:
    """By name, but for those that the model fills as it runs."""
    ops = [op for op in index.ops if index.root_of[op.id] is root]
    written = {value.storage for op in index.ops if op.in_place for value in op.outputs()}
    readers: dict[str, Call] = {}
    for op in ops:
        if any(value.name and value.name not in readers for value in index.reads[op.id]):
            for value in operands(op) if op.kind == "op" else index.reads[op.id]:
                if value.name and value.storage not in written:
                    readers.setdefault(value.name, op)
    return readers


def _from_source(recording: Recording, owner: ModuleInfo | None, attribute: str, tensor: Tensor) -> Allocation | None:
    """For memory that tdebug did not see being made: by `torch.Tensor(3, 4)`, or before `tdebug.check` was called."""
    if (
        owner is None
        or owner.builtin
        or in_library(owner.file)
        or internals.version(tensor)
        or unfilled.was_seen(tensor)
    ):
        return None
    tree = syntax(recording, owner.file)
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and spans(node, owner.line)]
    if not classes or classes[-1].name != owner.classes[0]:
        return None
    mentions = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    stores = [node for node in mentions if node.attr == attribute and isinstance(node.ctx, ast.Store)]
    stores = [node for node in stores if spans(classes[-1], node.lineno)]
    # A write through `.data` leaves no sign, so any that might reach it counts.
    through_data = [node for node in mentions if node.attr == "data"]
    if len(stores) != 1 or any(getattr(node.value, "attr", "") == attribute for node in through_data):
        return None
    if through_data and any(node.attr in _INITIALISES_ALL for node in mentions):
        return None
    statement = recording.syntax(owner.file).statement_at(stores[0].lineno).nodes[0]
    wrapper = getattr(statement, "value", None)
    maker = wrapper.args[0] if isinstance(wrapper, ast.Call) and wrapper.args else None
    if not (isinstance(maker, ast.Call) and isinstance(maker.func, ast.Attribute)):
        return None
    takes_sizes = len(maker.args) > 1 or any(isinstance(getattr(each, "value", None), int) for each in maker.args)
    if facts_named(maker.func.attr).kinds & Op.UNINITIALISED or (maker.func.attr.endswith("Tensor") and takes_sizes):
        return Allocation(owner.file, statement.lineno, ast.unparse(maker.func))
    return None
