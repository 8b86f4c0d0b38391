"""A recording into a file. Call it under `Quiet`."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import msgspec
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.recording import log
from tdebug.recording.tdb import schema
from tdebug.recording.tdb.container import Writer
from tdebug.recording.tdb.nesting import pack
from tdebug.recording.tdb.saved import Saved, recast
from tdebug.recording.values import Value
from tdebug.tensors.layout import elements, is_ordinary

LEFT_OUT = "this parameter was left out of the file to stay within --memory; its statistics remain"
NESTED = ("args", "kwargs", "received", "result", "state")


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
    rows = {value.id: store.row(value) for value in order}
    index.values, index.blocks = [rows[value.id] for value in tables.values], writer.blocks
    for terms, total in saved.recording.sums.items():
        if total.stats and all(term in rows for term, _ in terms) and (why := _first_missing(terms, rows)):
            shares = [(tables.numbers[term], _projection(cut)) for term, cut in terms]
            index.sums.append((shares, len(index.values)))
            index.values.append(_row(total, None, why))
    store.written.size = writer.finish(_encode(index))
    return store.written


def _first_missing(terms: Any, rows: dict[int, schema.Value]) -> str:
    return next((rows[term].missing for term, _ in terms if rows[term].missing), "")


def _is_parameter(value: Value) -> bool:
    return bool(value.name) and value.copy is None


def _projection(cut: log.Projection | None) -> schema.Projection | None:
    return recast(schema.Projection, cut) if cut else None


def _row(value: Value, view: schema.View | None, missing: str) -> schema.Value:
    return schema.Value(
        recast(schema.Layout, value.layout), value.storage, value.producer, value.edge, value.name, value.note,
        value.hooked, recast(schema.Stats, value.stats) if value.stats else None,
        (float(value.ends[0]), float(value.ends[1])) if value.ends else None, view, missing,
    )  # fmt: skip


def _encode(index: schema.Index) -> bytes:
    try:
        return msgspec.msgpack.encode(index)
    except UnicodeEncodeError:  # A file's name or an argument holds bytes that are not text.
        return msgspec.msgpack.encode(_as_text(msgspec.to_builtins(index)))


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
        if not is_ordinary(tensor) or not tensor.untyped_storage().nbytes():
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
                tensor = tensor.clone()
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

    def _pass(self, this: log.Pass) -> schema.Pass:
        seeds = [(edge, self._value(seed)) for edge, seed in this.seeds]
        return recast(schema.Pass, this, seeds=seeds, loss=self._optional(this.loss))

    def _model(self, model: log.Model) -> schema.Model:
        parameters = {name: self._value(value) for name, value in model.parameters.items()}
        return schema.Model(model.name, list(map(self._module, model.modules)), parameters)

    def index(self, saved: Saved) -> schema.Index:
        """All but the values and their blocks."""
        recording = saved.recording
        calls, models = list(map(self._call, recording.calls.values())), list(map(self._model, recording.models))
        return schema.Index(
            blocks=[], values=[], sums=[], calls=calls, models=models, top=recording.top,
            modules=[recast(schema.Module, module) for _, module in self._modules.values()],
            nodes=list(map(self._node, recording.nodes.values())),
            events=[recast(schema.Event, event) for event in recording.events],
            passes=list(map(self._pass, recording.passes)),
            failure=recast(schema.Failure, recording.failure) if recording.failure else None,
            guessed_inputs=recording.guessed_inputs, loss=self._optional(recording.loss), dropped=recording.dropped,
            sources={file: recording.source_lines(file) for file in sorted(saved.files())},
            findings=msgspec.convert(saved.findings, list[schema.Finding] | None, from_attributes=True),
            scene=saved.scene, event=recast(schema.Event, saved.event) if saved.event else None,
            fault=msgspec.convert(saved.fault, schema.Finding | None, from_attributes=True),
            extras={name: self._value(value) for name, value in saved.extras.items()},
        )  # fmt: skip
