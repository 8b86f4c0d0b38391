"""Writes module calls and ops into one recording. Every method needs `unobserved` or `Quiet`."""

import threading
import weakref
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tdebug.engine.capture.graph import GraphTracer, Hook
from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.capture.tracker import Tracker
from tdebug.recording import log
from tdebug.recording.log import Call, Model, ModuleInfo, Recording
from tdebug.recording.structure import freeze, values_in
from tdebug.recording.values import Value
from tdebug.tensors import internals


class Recorder:
    def __init__(self, recording: Recording, hook: Hook, step: int, since: int, watching: bool) -> None:
        """Autograd nodes with a sequence number below `since` are older than the recording."""
        self.recording = recording
        self.tracker = Tracker(recording.store, watching)
        self.graph = GraphTracer(recording, self.tracker, hook, step, since)
        self.first_step = step
        self.identities: list[Call] = []  # Leaf calls that made no autograd node, but pass a gradient through.
        self.trees: dict[int, ModuleTree] = {}
        self.namespaces: dict[str, dict[str, Any]] = {}  # The globals of each file whose lines were followed.
        self._callables: dict[int, Any] = {}  # The module or function behind each call.
        self._listed: set[int] = set()

    def next_step(self, step: int) -> None:
        self.recording.store.next_step()
        self.tracker.forget_parameters()
        self.tracker.forget_freed_tensors()
        self.graph.next_step(step)
        self.identities, self._listed = [], set()

    def forget_tree(self, tree: ModuleTree) -> None:
        """The program has deleted this model. Python's collector may call this at any point, so nothing is resized."""
        parameters = set(map(id, tree.parameters))
        self.tracker.forget_parameters(parameters)
        self.graph.forget_leaves(parameters)
        self._callables = {call: kept for call, kept in self._callables.items() if id(kept) not in tree.members}

    def leaves(self) -> list[Tensor]:
        """The roots' parameters, and any other leaves of this step's graph."""
        found = {id(parameter): parameter for tree in self.trees.values() for parameter in tree.parameters}
        return list((found | {id(leaf): leaf for leaf in self.graph.leaves.values()}).values())

    def callable_of(self, call: Call | None) -> Any:
        """The module or function that was called; None if it is gone."""
        kept = self._callables.get(call.id) if call else None
        return kept() if type(kept) is weakref.ref else kept

    def operand(self, tensor: Tensor) -> Value:
        value = self.tracker.current(tensor) or self.tracker.capture(tensor, None)
        if value.edge is None and tensor.requires_grad:
            self.graph.link(value, tensor, None)
        return value

    def passing(self, tensor: Tensor) -> Value:
        """A module's input or output. Reading a stale view's `grad_fn` would renumber it, so that waits for an op."""
        value = self.tracker.current(tensor)
        if value is None:
            stale_view = internals.view_base(tensor) is not None and self.tracker.last(tensor)
            value = self.tracker.capture(tensor, None)
            if stale_view:
                return value
        if value.edge is None and tensor.requires_grad:
            self.graph.link(value, tensor, None)
        return value

    def begin(
        self,
        kind: Literal["module", "op", "aten"],
        name: str,
        info: ModuleInfo | None,
        parent: Call | None,
        frame: FrameType | None,
        called: Any = None,
    ) -> Call:
        recording = self.recording
        if len(recording.calls) >= log.CALL_LIMIT:
            recording.drop_oldest()
            self._callables = {call: kept for call, kept in self._callables.items() if call in recording.calls}
        if frame is not None:
            call = recording.begin(kind, name, info, parent, self.graph.step, frame.f_code.co_filename, frame.f_lineno)
        else:
            place = (parent.file, parent.line) if parent else (None, None)
            call = recording.begin(kind, name, info, parent, self.graph.step, *place)
        call.thread = threading.get_ident()
        self._callables[call.id] = called
        return call

    def enter(self, call: Call, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Returns the autograd sequence number at which the call starts."""
        if (training := module.__dict__.get("training")) is None:  # A compiled wrapper asks its model.
            training = internals.is_compiled(module) and module.training
        call.training = training
        call.args = freeze(args, self.passing)
        if kwargs:
            call.kwargs = freeze(kwargs, self.passing)
        return self.graph.mark(call)

    def read_state(self, call: Call, module: nn.Module) -> None:
        parameters, buffers = internals.own_parameters(module), internals.own_buffers(module)
        if not (parameters or buffers):
            return
        state = {}
        for name, tensor in (parameters | buffers if buffers else parameters).items():
            if tensor is not None:
                if call.training and name in buffers:  # BatchNorm updates its statistics with no sign of it.
                    self.tracker.before_write(tensor, None)
                value = state[name] = self.operand(tensor)
                if not value.name:
                    value.name = f"{call.name}.{name}" if call.name else name
        call.state = state or None

    def list_model(self, tree: ModuleTree) -> None:
        """Name a root's parameters, and list its parts so that those never reached can be shown."""
        if id(tree) in self._listed:
            return
        self._listed.add(id(tree))
        parameters = {}
        for name, parameter in tree.named_parameters():
            value = parameters[name] = self.operand(parameter)
            value.name = name
        models = self.recording.models
        models[:] = [model for model in models if model.modules is not tree.infos]
        models.append(Model(name=tree.name, modules=tree.infos, parameters=parameters))

    def leave(self, call: Call, output: Any, first_node: int) -> None:
        def unseen_result(tensor: Tensor) -> Value:
            fresh = self.tracker.current(tensor) is None
            value = self.passing(tensor)
            if fresh:
                value.producer = call.id
            return value

        call.result = freeze(output, unseen_result if call.opaque else self.passing)
        made_nodes = self.graph.mark(self.recording.get(call.parent)) > first_node
        if not made_nodes and call.leaf and any(value.edge for value in values_in(call.result)):
            self.identities.append(call)

    def finish_op(self, op: Call, result: Any, written: list[Tensor], source: Tensor | None = None) -> None:
        """`source` has the result's elements, if those are still on their way from a device."""
        tracker = self.tracker

        def output(tensor: Tensor) -> Value:
            value = tracker.current(tensor) or tracker.capture(tensor, op.id, None if source is None else from_source)
            if value.edge is None and tensor.requires_grad:
                self.graph.link(value, tensor, op)
            return value

        def from_source(value: Value) -> None:
            assert source is not None
            tracker.keep(value, source.detach().to(getattr(torch, value.layout.dtype)).expand(value.layout.shape))

        if not written:
            op.result = freeze(result, output)
            return
        overwritten = [(tracker.last(tensor), internals.view_base(tensor)) for tensor in written]
        op.in_place = True
        op.result = freeze(written[0] if result is None else result, output)
        for view, base in overwritten:
            if view is not None and base is not None and op.grad_enabled:
                self.graph.overwritten(view, base)
