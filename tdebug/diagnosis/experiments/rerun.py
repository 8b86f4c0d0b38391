"""Calling a root again, for the checks that one run cannot settle."""

import io
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import nn

from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import argument, is_op
from tdebug.diagnosis.analysis.reading import nbytes
from tdebug.diagnosis.messages import error_text
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call
from tdebug.recording.structure import Opaque
from tdebug.tensors import devices

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
Saved = Literal["dropped", "host", "device"]
ROOT_LIMIT = 4


class Rerun(Protocol):
    call: Call

    def inputs(self) -> Inputs: ...
    def state(self) -> list[tuple[str, torch.Tensor]]: ...
    def module(self, saved: Saved = "dropped") -> AbstractContextManager[nn.Module]: ...


@dataclass
class RerunChoice:
    safe: list[Rerun] = field(default_factory=list)
    left_out: str = ""  # Why some model is not among them.


def choose_reruns(index: DataflowIndex, offered: Sequence[Rerun]) -> RerunChoice:
    """The latest whole call of each model, unless making it again would change something that is not put back."""
    failure = index.recording.failure
    if failure and failure.cause:
        return RerunChoice([], "the device has failed" if failure.cause == "device" else "memory has run out")
    latest = {id(rerun.call.module): rerun for rerun in offered if rerun.call.done and not rerun.call.error}
    if not latest:
        return RerunChoice([], "there is no finished call to make again")
    writers, choice = _roots_that_write(index), RerunChoice()
    for rerun in latest.values():
        call = rerun.call
        if call.module is None or call.opaque or _is_loss_or_metric(index, call):
            continue
        if reason := why_unsafe(index, call, writers):
            choice.left_out = reason
        else:
            choice.safe.append(rerun)
    if len(choice.safe) > ROOT_LIMIT:
        return RerunChoice(choice.safe[-ROOT_LIMIT:], f"only the last {ROOT_LIMIT} models were called again")
    return choice


def why_unsafe(index: DataflowIndex, call: Call, writers: set[int] | None = None) -> str:
    if call.id in (_roots_that_write(index) if writers is None else writers):
        return f"{call.title} writes to a parameter or an older tensor, so it was not called again"
    if holds_object((call.args, call.kwargs)):
        return f"{call.title} takes an object that it may change, so it was not called again"
    return "" if _fits(index, call) else f"there is not enough free memory to call {call.title} again"


def _fits(index: DataflowIndex, root: Call) -> bool:
    """Whether there is room for its largest result twice. A host that runs out may kill the program, and not raise."""
    largest: dict[str, int] = defaultdict(int)
    for op in index.ops:
        given = {value.storage for value in index.reads[op.id]}
        for value in op.outputs() if index.root_of[op.id] is root else ():
            if value.storage not in given and not value.layout.kind:
                largest[value.layout.device] = max(largest[value.layout.device], nbytes(value))
    free = {name: devices.free_memory(torch.device(name)) for name in largest}
    return all(room is None or 2 * largest[name] <= room for name, room in free.items())


def _is_loss_or_metric(index: DataflowIndex, root: Call) -> bool:
    """It takes another call's result, and either returns only scalars or has no parameters."""
    if all(value.producer is None for value in root.inputs()):
        return False
    models = (model for model in index.recording.models if root.module and model.name == root.module.root)
    return all(value.layout.numel == 1 for value in root.outputs()) or not any(model.parameters for model in models)


def holds_object(item: Any) -> bool:
    """Such as a key-value cache, which a second call would add to."""
    if isinstance(item, dict | tuple | list):
        return any(map(holds_object, item.values() if isinstance(item, dict) else item))
    return isinstance(item, Opaque)


def _roots_that_write(index: DataflowIndex) -> set[int]:
    """Those that wrote to a parameter, or to an older tensor that is neither an input nor a buffer."""
    parameters = {value.storage for model in index.recording.models for value in model.parameters.values()}
    lent = {value.storage for call in index.modules for value in (call.state or {}).values()} - parameters
    lent |= {value.storage for root in index.roots for value in root.inputs()}
    made_in: dict[int, int | None] = {}
    unsafe = set()
    for op in index.ops:
        root = index.root_of[op.id].id
        for value in index.reads[op.id]:
            made_in.setdefault(value.storage, None)
        for value in op.outputs():
            made_in.setdefault(value.storage, root)
            if op.in_place and value.storage not in lent and made_in[value.storage] != root:
                unsafe.add(root)
        if is_op(op, Op.EMBEDDING) and argument(op, "max_norm") is not None:
            unsafe.add(root)
    return unsafe


class ModelRaised(Refusal):
    pass


def call_module(module: nn.Module, inputs: Inputs, observer: AbstractContextManager[Any]) -> Any:
    """Raises Refusal if the model raises."""
    try:
        with observer:
            return module(*inputs[0], **inputs[1])
    except Exception as error:  # noqa: BLE001 - the user's code may raise anything, which then proves nothing.
        if devices.is_out_of_memory(error):
            raise Refusal("there was not enough free memory to call the model again") from None
        raise ModelRaised(f"calling the model again raised {error_text(type(error).__name__, str(error))}") from None


@contextmanager
def quietly(rerun: Rerun, saved: Saved = "dropped") -> Iterator[nn.Module]:
    """The module to call. What it prints or warns of, the user has already seen."""
    with rerun.module(saved) as module, redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # No op shows a forward that rebinds `.data` or calls backward.
        held = [(p, p.data, p.grad) for p in module.parameters() if not nn.parameter.is_lazy(p)]
        try:
            for parameter, _, _ in held:
                parameter.grad = None
            yield module
        finally:
            for parameter, data, gradient in held:
                if parameter.layout is torch.strided and parameter.data_ptr() != data.data_ptr():
                    parameter.data = data
                parameter.grad = gradient


@contextmanager
def evaluating(rerun: Rerun) -> Iterator[nn.Module]:
    """Without dropout, BatchNorm's statistics or gradients."""
    with quietly(rerun) as module, torch.no_grad():
        for part in module.modules():  # Not `eval()`, whose overrides may merge weights.
            if not isinstance(part, torch.jit.ScriptModule):
                part.training = False
        yield module
