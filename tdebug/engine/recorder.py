"""Writes module calls and ops into one recording. Every method needs `Quiet`."""

import threading
from collections import deque
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tdebug.engine.graph import GraphTracer, Hook
from tdebug.engine.names import Family
from tdebug.engine.replay import Snapshot
from tdebug.engine.tracker import Tracker
from tdebug.recording import log
from tdebug.recording.log import Call, Model, ModuleInfo, Recording
from tdebug.recording.structure import freeze, tensors_in
from tdebug.recording.values import Value
from tdebug.tensors import internals

SNAPSHOT_LIMIT = 256
SNAPSHOT_BYTES = 1 << 28


class Recorder:
    def __init__(self, recording: Recording, hook: Hook, step: int, since: int) -> None:
        self.recording = recording
        self.tracker = Tracker(recording.store, watching=False)
        self.graph = GraphTracer(recording, self.tracker, hook, since)
        self.first_step = self.graph.step = step
        self.callables: dict[int, Any] = {}  # The module or function behind each call.
        self.identities: list[Call] = []  # Leaf calls that made no autograd node, but pass a gradient through.
        self.snapshots: deque[Snapshot] = deque()
        self.families: dict[int, Family] = {}
        self._listed: set[int] = set()

    def next_step(self, step: int) -> None:
        self.tracker.forget_parameters()
        self.tracker.forget_the_dead()
        self.graph.next_step(step)
        self.identities, self._listed = [], set()

    def operand(self, tensor: Tensor) -> Value:
        value = self.tracker.current(tensor) or self.tracker.capture(tensor, None)
        if value.edge is None and tensor.requires_grad:
            self.graph.link(value, tensor, None)
        return value

    def passing(self, tensor: Tensor) -> Value:
        """A module's input or output. Reading a stale view's `grad_fn` would renumber it, so that waits for an op."""
        if internals.view_base(tensor) is not None and self.tracker.last(tensor) and not self.tracker.current(tensor):
            return self.tracker.capture(tensor, None)
        return self.operand(tensor)

    def begin(
        self, kind: Literal["module", "op", "aten"], name: str, info: ModuleInfo | None, parent: Call | None,
        frame: FrameType | None, grad_enabled: bool,
    ) -> Call:  # fmt: skip
        recording = self.recording
        if len(recording.calls) >= log.CALL_LIMIT:
            recording.drop_oldest()
            self.callables = {call: kept for call, kept in self.callables.items() if call in recording.calls}
        call = Call(
            id=recording.next_call, kind=kind, name=name, module=info, parent=parent.id if parent else None,
            depth=parent.depth + 1 if parent else 0, step=self.graph.step,
            file=frame.f_code.co_filename if frame else parent.file if parent else None,
            line=frame.f_lineno if frame else parent.line if parent else None,
            grad_enabled=grad_enabled, thread=threading.get_ident(),
        )  # fmt: skip
        recording.add(call)
        return call

    def enter(self, call: Call, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Returns the autograd sequence number at which the call starts."""
        call.training = module.__dict__.get("training", False)
        call.args = freeze(args, self.passing)
        call.kwargs = freeze(kwargs, self.passing) if kwargs else None
        self.callables[call.id] = module
        return self.graph.mark(call)

    def read_state(self, call: Call, module: nn.Module) -> None:
        prefix = call.name + "." if call.name else ""
        state = {}
        for name, parameter in internals.own_parameters(module).items():
            if parameter is not None:
                state[name] = self.operand(parameter)
        for name, buffer in internals.own_buffers(module).items():
            if buffer is not None:
                if call.training:  # BatchNorm updates its statistics with no sign of it.
                    self.tracker.before_write(buffer, None)
                state[name] = self.operand(buffer)
        for name, value in state.items():
            value.name = value.name or prefix + name
        call.state = state or None

    def list_model(self, family: Family) -> None:
        """Name a root's parameters, and list its parts so that those never reached can be shown."""
        root = family.root()
        if root is None or id(family) in self._listed:
            return
        self._listed.add(id(family))
        parameters = {}
        for name, parameter in root.named_parameters():
            parameters[name] = self.operand(parameter)
            parameters[name].name = name
        models = self.recording.models
        models[:] = [model for model in models if model.modules is not family.infos]
        models.append(Model(name=family.name, modules=family.infos, parameters=parameters))

    def leave(self, call: Call, output: Any, first_node: int) -> None:
        def result(tensor: Tensor) -> Value:
            fresh = self.tracker.current(tensor) is None
            value = self.passing(tensor)
            if fresh and call.opaque:
                value.producer = call.id
            return value

        call.result = freeze(output, result)
        made_nodes = self.graph.mark(self.recording.get(call.parent)) > first_node
        if not made_nodes and call.leaf and any(value.edge for value in call.outputs()):
            self.identities.append(call)

    def finish_op(self, op: Call, result: Any, written: list[Tensor]) -> None:
        overwritten = [(self.tracker.last(tensor), internals.view_base(tensor)) for tensor in written]

        def output(tensor: Tensor) -> Value:
            value = self.tracker.current(tensor) or self.tracker.capture(tensor, op.id)
            if value.edge is None and tensor.requires_grad:
                self.graph.link(value, tensor, op)
            return value

        op.in_place = bool(written)
        op.result = freeze(written[0] if written and result is None else result, output)
        for view, base in overwritten:
            if view is not None and base is not None and op.grad_enabled:
                self.graph.overwritten(view, base)

    def remember(self, snapshot: Snapshot) -> None:
        snapshots = self.snapshots
        snapshots.append(snapshot)
        while len(snapshots) > 1 and (
            len(snapshots) > SNAPSHOT_LIMIT or sum(kept.nbytes for kept in snapshots) > SNAPSHOT_BYTES
        ):
            snapshots.popleft()

    def awaits_backward(self) -> bool:
        """Whether some root's graph is still to be used, as a generator's is after its discriminator's step."""
        nodes = self.recording.nodes
        for snapshot in self.snapshots:
            ends = [nodes[value.edge[0]] for value in snapshot.call.outputs() if value.edge and value.edge[0] in nodes]
            if ends and not any(node.flows for node in ends):
                return True
        return False


def written_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an op writes in place."""
    if name[-1] == "_":
        if name in _WRITING_METHODS or not (name.endswith("__") or name in _HARMLESS):
            return tensors_in(args[0] if args else next(iter(kwargs.values()), None))
    elif kwargs:
        if kwargs.get("inplace") and args:
            return tensors_in(args[0])
        if "out" in kwargs:
            return tensors_in(kwargs["out"])
    return []


_WRITING_METHODS = {"__setitem__"} | {
    f"__i{name}__"
    for name in [
        "add",
        "sub",
        "mul",
        "div",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    ]
}
_HARMLESS = {"requires_grad_", "share_memory_"}


def autocasting() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
