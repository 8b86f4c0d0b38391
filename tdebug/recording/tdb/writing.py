"""A recording into a file. Call it under `Quiet`."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import msgspec
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.recording import log
from tdebug.recording.lines import Activation, Lines, Visit
from tdebug.recording.tdb import schema
from tdebug.recording.tdb.container import Writer
from tdebug.recording.tdb.nesting import pack
from tdebug.recording.tdb.saved import Saved, recast
from tdebug.recording.values import Value
from tdebug.tensors import devices
from tdebug.tensors.layout import elements, is_ordinary

LEFT_OUT = "this parameter was left out of the file to stay within --memory; its statistics remain"
NESTED = ("args", "kwargs", "received", "result", "state")
_ENCODED = ("values", "calls", "nodes", "events")  # The long tables, whose rows are encoded as they are made.


@dataclass
class Written:
    size: int = 0
    kept: int = 0  # Tensors with their elements.
    lost: int = 0  # Those whose elements were gone already.
    left_out: int = 0  # Parameters beyond the budget.


def write(file: IO[bytes], saved: Saved, budget: float, rescued: Mapping[int, Tensor] | None = None) -> Written:
    """Parameters get `budget` bytes, beside the kept copies. `rescued` has elements that values lost, by their id."""
    writer = Writer(file)
    tables = _Tables()
    index = tables.index(saved)
    store = _Elements(writer, budget, rescued or {})
    # The smallest parameters go first, so that as many as possible fit.
    order = sorted(tables.values, key=lambda value: value.layout.numel if _is_parameter(value) else 0)
    index.values = [_encoded(None)] * len(order)
    missing: dict[int, str] = {}
    for value in order:
        row = store.row(value)
        index.values[tables.numbers[value.id]] = _encoded(row)
        if row.missing:
            missing[value.id] = row.missing
    for terms, total in saved.recording.sums.items():
        why = next((missing[term] for term, _ in terms if term in missing), "")
        if why and total.stats and all(term in tables.numbers for term, _ in terms):
            index.sums.append(([(tables.numbers[term], _projection(cut)) for term, cut in terms], len(index.values)))
            index.values.append(_encoded(_row(total, None, why)))
    index.blocks = writer.blocks
    parts = {name: getattr(index, name) for name in index.__struct_fields__}
    store.written.size = writer.finish(
        msgspec.msgpack.encode({name: part if name in _ENCODED else _encoded(part) for name, part in parts.items()})
    )
    return store.written


def _is_parameter(value: Value) -> bool:
    return bool(value.name) and value.copy is None


def _projection(cut: log.Projection | None) -> schema.Projection | None:
    return recast(schema.Projection, cut) if cut else None


def _row(value: Value, view: schema.View | None, missing: str) -> schema.Value:
    stats = value.summary() if value.pending_stats else value.stats
    ends = value.range() if value.extremes else None
    return schema.Value(
        layout=recast(schema.Layout, value.layout),
        storage=value.storage,
        producer=value.producer,
        edge=value.edge,
        name=value.name,
        hooked=value.hooked,
        stats=recast(schema.Stats, stats) if stats else None,
        ends=(ends[0], ends[1]) if ends else None,
        view=view,
        missing=missing,
    )


def _encoded(row: Any) -> Any:
    """As bytes at once, since a million rows as objects would take more memory than the recording."""
    try:
        return msgspec.Raw(msgspec.msgpack.encode(row))
    except UnicodeEncodeError:  # A file's name or an argument holds bytes that are not text.
        return _encoded(_as_text(msgspec.to_builtins(row)))


def _as_text(item: Any) -> Any:
    if isinstance(item, dict):
        return {_as_text(key): _as_text(part) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return [_as_text(part) for part in item]
    return item.encode(errors="backslashreplace").decode() if isinstance(item, str) else item


class _Elements:
    """Writes each storage once, however many values are views of it."""

    def __init__(self, writer: Writer, budget: float, rescued: Mapping[int, Tensor]) -> None:
        self._writer, self._room, self._rescued = writer, budget, rescued
        self._blocks: dict[int, tuple[weakref.ref[Any], int]] = {}
        self.written = Written()

    def row(self, value: Value) -> schema.Value:
        try:
            with devices.errors_as_refusals():
                view = self._view(value, self._tensor(value))
        except Refusal as refusal:
            self.written.lost += 1
            return _row(value, None, str(refusal))
        if view is None:
            self.written.left_out += 1
            value.summary()
            return _row(value, None, LEFT_OUT)
        self.written.kept += 1
        return _row(value, view, "")

    def _tensor(self, value: Value) -> Tensor:
        tensor = self._rescued[value.id] if value.id in self._rescued else value.tensor()
        if value.layout.kind:
            value.summary()  # Its note says how the elements that are stored relate to the tensor.
        if not (is_ordinary(tensor) and tensor.is_cpu and tensor.untyped_storage().nbytes()):
            tensor = elements(tensor)[0]
        return tensor.detach().resolve_conj().resolve_neg()

    def _view(self, value: Value, tensor: Tensor) -> schema.View | None:
        storage = tensor.untyped_storage()
        known = self._blocks.get(id(storage))
        if known is None or known[0]() is not storage:
            if _is_parameter(value):
                if tensor.nbytes > self._room:
                    return None
                self._room -= tensor.nbytes
            if value.copy is None and storage.nbytes() > 2 * tensor.nbytes:  # As a batch cut from a whole data set.
                tensor = tensor.to("cpu", copy=True)
                storage = tensor.untyped_storage()
            known = self._blocks[id(storage)] = weakref.ref(storage), self._writer.add(storage)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return schema.View(known[1], dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class _Tables:
    """Numbers the values and modules as it meets them."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.numbers: dict[int, int] = {}
        self._modules: dict[int, tuple[int, log.ModuleInfo]] = {}

    def _value(self, value: Value) -> int:
        if value.id not in self.numbers:
            self.numbers[value.id] = len(self.values)
            self.values.append(value)
        return self.numbers[value.id]

    def _optional(self, value: Value | None) -> int | None:
        return None if value is None else self._value(value)

    def _module(self, module: log.ModuleInfo) -> int:
        return self._modules.setdefault(id(module), (len(self._modules), module))[0]

    def _call(self, call: log.Call) -> schema.Call:
        nested = {name: pack(getattr(call, name), self._value) for name in NESTED}
        return recast(schema.Call, call, module=self._module(call.module) if call.module else None, **nested)

    def _node(self, node: log.Node) -> schema.Node:
        uses = [(use.output, use.node, use.slot, _projection(use.projection)) for use in node.uses]
        flows = {
            number: (list(map(self._optional, flow.arrived)), list(map(self._optional, flow.sent)))
            for number, flow in node.flows.items()
        }
        return recast(schema.Node, node, uses=uses, leaf=self._optional(node.leaf), flows=flows)

    def _pass(self, backward_pass: log.Pass) -> schema.Pass:
        seeds = [(edge, self._value(seed)) for edge, seed in backward_pass.seeds]
        return recast(schema.Pass, backward_pass, seeds=seeds, loss=self._optional(backward_pass.loss))

    def _model(self, model: log.Model) -> schema.Model:
        parameters = {name: self._value(value) for name, value in model.parameters.items()}
        return schema.Model(model.name, list(map(self._module, model.modules)), parameters)

    def _variables(self, variables: dict[str, Any], call: int | None) -> dict[str, Any]:
        """A script's own strings stay out of the file, as they may be keys or passwords."""
        return {name: pack(item, self._value, keeps_text=call is not None) for name, item in variables.items()}

    def _activation(self, activation: Activation) -> schema.Activation:
        return recast(schema.Activation, activation, variables=self._variables(activation.variables, activation.call))

    def _visit(self, lines: Lines, visit: Visit) -> schema.Visit:
        return recast(schema.Visit, visit, changes=self._variables(visit.changes, lines.activation_of(visit).call))

    def index(self, saved: Saved) -> schema.Index:
        """All but the values and their blocks."""
        recording, diagnosis = saved.recording, saved.diagnosis
        calls = [_encoded(self._call(call)) for call in recording.calls.values()]
        models = list(map(self._model, recording.models))
        return schema.Index(
            blocks=[],
            values=[],
            sums=[],
            calls=calls,
            models=models,
            top=recording.top_level,
            modules=[recast(schema.Module, module) for _, module in self._modules.values()],
            nodes=[_encoded(self._node(node)) for node in recording.nodes.values()],
            events=[_encoded(recast(schema.Event, event)) for event in recording.events],
            passes=list(map(self._pass, recording.passes)),
            failure=recast(schema.Failure, recording.failure) if recording.failure else None,
            guessed_inputs=recording.guessed_inputs,
            loss=self._optional(recording.loss),
            dropped=recording.dropped,
            sources={file: recording.source_lines(file) for file in sorted(saved.files())},
            findings=msgspec.convert(
                diagnosis and diagnosis.findings, list[schema.Finding] | None, from_attributes=True
            ),
            checked=diagnosis.checked if diagnosis else [],
            skipped=[(check.kind, check.reason) for check in diagnosis.skipped] if diagnosis else [],
            scene=saved.scene,
            event=recast(schema.Event, saved.event) if saved.event else None,
            fault=msgspec.convert(saved.fault, schema.Finding | None, from_attributes=True),
            activations=list(map(self._activation, recording.lines.activations.values())),
            visits=[self._visit(recording.lines, visit) for visit in recording.lines.visits.values()],
            extras={name: self._value(value) for name, value in saved.extras.items()},
        )
