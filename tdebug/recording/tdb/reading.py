"""A file into a recording, whose tensors stay on the disk until they are asked for."""

import os
from functools import partial
from typing import IO, Any

import msgspec
import torch
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Layout, Stats
from tdebug.protocol.views import Diagnosis, Finding, SkippedCheck
from tdebug.recording import log
from tdebug.recording.lines import Activation, Lines, Visit
from tdebug.recording.tdb import schema
from tdebug.recording.tdb.container import Reader
from tdebug.recording.tdb.nesting import unpack
from tdebug.recording.tdb.saved import Saved, recast
from tdebug.recording.tdb.writing import NESTED
from tdebug.recording.values import Value, gone

_SPARSE = {"sparse_coo": torch.sparse_coo, "sparse_csr": torch.sparse_csr, "sparse_csc": torch.sparse_csc}


def load(name: str, budget: int) -> Saved:
    """Raises Refusal for a file that cannot be opened."""
    path = os.path.expanduser(name)
    if os.path.exists(path) and not os.path.isfile(path):
        raise Refusal(f"cannot open {name}: it is not a plain file")
    try:
        with open(path, "rb") as file:
            return read(file, name, budget)
    except OSError as error:
        raise Refusal(f"cannot open {name}: {error.strerror}") from None


def read(file: IO[bytes], name: str, budget: int) -> Saved:
    """The file may be closed afterwards. Up to `budget` bytes of the tensors that were read stay in memory."""
    reader = Reader(file, name, budget)
    try:
        return _saved(msgspec.msgpack.decode(reader.index(), type=schema.Index), reader)
    except (msgspec.DecodeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise reader.damaged(f"its index makes no sense ({error})") from None


def _saved(index: schema.Index, reader: Reader) -> Saved:
    values = [_value(row, index.blocks, reader) for row in index.values]
    modules = [recast(log.ModuleInfo, row) for row in index.modules]
    recording = log.Recording(0)
    for call in index.calls:
        nested = {name: unpack(getattr(call, name), values) for name in NESTED}
        module = None if call.module is None else modules[call.module]
        recording.calls[call.id] = recast(log.Call, call, module=module, **nested)
    recording.nodes = {row.id: _node(row, values) for row in index.nodes}
    recording.events = [recast(log.Event, row) for row in index.events]
    for backward_pass in index.passes:
        seeds = [(edge, values[seed]) for edge, seed in backward_pass.seeds]
        recording.passes.append(
            recast(log.Pass, backward_pass, seeds=seeds, loss=_optional(backward_pass.loss, values))
        )
    for model in index.models:
        parameters = {name: values[number] for name, number in model.parameters.items()}
        recording.models.append(
            recast(log.Model, model, modules=[modules[n] for n in model.modules], parameters=parameters)
        )
    for terms, total in index.sums:
        recording.sums[tuple((values[term].id, _projection(cut)) for term, cut in terms)] = values[total]
    recording.failure = recast(log.Failure, index.failure) if index.failure else None
    recording.top_level, recording.dropped, recording.guessed_inputs = index.top, index.dropped, index.guessed_inputs
    recording.loss, recording.next_call = _optional(index.loss, values), max(recording.calls, default=-1) + 1
    _check_calls(recording)
    recording.lines = _lines(index, values)
    for each in recording.calls.values():  # The first release had these notes in place of the fields.
        each.scales_loss |= each.notes == ("scales the loss",)
        each.incomplete |= any(note.startswith(("only watched", "recording began part")) for note in each.notes)
    findings = msgspec.convert(index.findings, list[Finding] | None, from_attributes=True)
    skipped = [SkippedCheck(kind, reason) for kind, reason in index.skipped]
    saved = Saved(
        recording,
        index.scene,
        recast(log.Event, index.event) if index.event else None,
        msgspec.convert(index.fault, Finding | None, from_attributes=True),
        None if findings is None else Diagnosis(findings, index.checked, skipped),
        {name: values[number] for name, number in index.extras.items()},
    )
    # With an entry for every file, none is looked for on this machine.
    recording.sources = {file: [] for file in saved.files()} | index.sources
    return saved


def _check_calls(recording: log.Recording) -> None:
    """A walk up or down the tree must end."""
    calls = recording.calls
    for call in calls.values():
        if call.parent is not None and call.parent >= call.id:
            raise ValueError(f"call {call.id} is older than its parent")
        if any(calls[child].parent != call.id for child in call.children or ()):
            raise ValueError(f"call {call.id} lists another's child")
    if unknown := {*recording.top_level, *(event.call for event in recording.events)} - calls.keys():
        raise ValueError(f"there is no call {min(unknown)}")


def _lines(index: schema.Index, values: list[Value]) -> Lines:
    def unpacked(variables: dict[str, Any]) -> dict[str, Any]:
        return {name: unpack(item, values) for name, item in variables.items()}

    lines = Lines()
    for row in index.activations:
        if row.caller is not None and -row.caller >= row.id:
            raise ValueError(f"frame {row.id} is older than its caller")
        lines.add_activation(recast(Activation, row, variables=unpacked(row.variables)))
    for visit in index.visits:
        if -visit.id <= lines.activations[visit.activation].id:
            raise ValueError(f"line {visit.line} is older than its frame")
        lines.add_visit(recast(Visit, visit, changes=unpacked(visit.changes)))
    return lines


def _optional(number: int | None, values: list[Value]) -> Value | None:
    return None if number is None else values[number]


def _projection(cut: schema.Projection | None) -> log.Projection | None:
    return recast(log.Projection, cut) if cut else None


def _node(row: schema.Node, values: list[Value]) -> log.Node:
    uses = [log.Use(output, node, slot, _projection(cut)) for output, node, slot, cut in row.uses]
    flows = {
        number: log.Flow([_optional(n, values) for n in arrived], [_optional(n, values) for n in sent])
        for number, (arrived, sent) in row.flows.items()
    }
    return recast(log.Node, row, uses=uses, leaf=_optional(row.leaf, values), flows=flows)


def _value(row: schema.Value, blocks: list[schema.Block], reader: Reader) -> Value:
    value = Value(recast(Layout, row.layout), row.storage, row.producer)
    value.edge, value.name, value.hooked, value.extremes = row.edge, row.name, row.hooked, row.ends
    value.stats = recast(Stats, row.stats) if row.stats else None
    if row.view is None:
        value.source = gone(row.missing or "it is not in the file")
    else:
        sparse = _SPARSE.get(row.layout.kind) if row.view.shape == row.layout.shape else None
        value.source = partial(_tensor, reader, blocks[row.view.block], row.view, sparse)
    return value


def _tensor(reader: Reader, block: schema.Block, view: schema.View, sparse: torch.layout | None) -> Tensor:
    dtype = vars(torch).get(view.dtype)
    if not isinstance(dtype, torch.dtype):
        raise Refusal(f"torch {torch.__version__} has no {view.dtype}")
    data = reader.block(block)
    if not data.numel():
        data = torch.empty(0, dtype=dtype)
    try:
        whole = data[: data.numel() - data.numel() % dtype.itemsize].view(dtype)
        tensor = whole.as_strided(view.shape, view.stride, view.offset)
    except RuntimeError:
        raise reader.damaged("this tensor does not fit its bytes") from None
    # A batch of compressed matrices needs as many zeros in each, which dropping the stored ones may undo.
    return tensor.to_sparse(layout=sparse) if sparse == torch.sparse_coo or (sparse and tensor.dim() == 2) else tensor
