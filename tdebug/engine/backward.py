"""Follows a backward pass through hooks on its nodes, and turns it into module events.

Autograd runs nodes in the reverse of the order in which they were made. So a call begins when the first node inside
it is about to run, and has ended once a node outside it is.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tdebug.engine.recorder import Recorder
from tdebug.recording.gradients import grad_in, grad_out
from tdebug.recording.log import Call, Event, Flow, Node, Pass
from tdebug.recording.values import Value
from tdebug.tensors.internals import Quiet, has_backward_hooks

Gradients = tuple[Tensor | None, ...]


class Walk:
    def __init__(self, recorder: Recorder, this: Pass, emit: Callable[[Event, Call], None]) -> None:
        self.recorder, self.recording, self.this, self._emit = recorder, recorder.recording, this, emit
        self.node: Node | None = None  # The one that is running, or about to.
        self.arriving: list[Tensor | None] = []  # Its gradients, which `set` may replace.
        self.open: list[Call] = []
        self._identities = list(recorder.identities)
        self._parent: int | None = -1
        self._line: tuple[str | None, int | None] | None = None

    def keep(self, gradient: Any) -> Value | None:
        if gradient is None:
            return None
        tracker = self.recorder.tracker
        return tracker.current(gradient) or tracker.capture(gradient, None)

    def before(self, node: Node, gradients: Gradients) -> Gradients | None:
        with Quiet():
            node.flows[self.this.id] = Flow([self.keep(gradient) for gradient in gradients])
        self.node, self.arriving = node, list(gradients)
        call = self.recording.get(node.call)
        if call is not None:
            if self._identities and self._identities[-1].id > call.id:
                self._cross_identities(call.id)
            parent = call.id if call.kind == "module" else call.parent
            if parent != self._parent:
                self._move_to(self.recording.get(parent))
        edited, self.arriving = tuple(self.arriving), []
        return None if all(new is old for new, old in zip(edited, gradients)) else edited

    def after(self, node: Node, sent: Gradients) -> None:
        flow = node.flows[self.this.id]
        if not node.opaque:
            with Quiet():
                flow.sent = [self.keep(gradient) for gradient in sent]
        self.node = None
        if call := self.recording.get(node.call):
            if node.name == "BackwardHookFunctionBackward":
                self._note_hook(call, flow)
            line = call.file, call.line
            starts_line, self._line = line != self._line, line
            self._emit(Event(call.id, "backward", "after", node.id, starts_line), call)

    def finish(self) -> None:
        self._cross_identities(-1)
        self._move_to(None)

    def _cross_identities(self, down_to: int) -> None:
        while self._identities and self._identities[-1].id > down_to:
            call = self._identities.pop()
            if call.id in self.recording.calls and any(grad_out(self.recording, call, v) for v in call.outputs()):
                self._move_to(call)

    def _move_to(self, target: Call | None) -> None:
        self._parent = target.id if target else None
        chain = list(self.recording.stack(target))[::-1]
        shared = 0
        while shared < min(len(chain), len(self.open)) and chain[shared] is self.open[shared]:
            shared += 1
        while len(self.open) > shared:
            call = self.open.pop()
            self._settle(call)
            self._emit(Event(call.id, "backward", "after"), call)
        for call in chain[shared:]:
            self.open.append(call)
            self._emit(Event(call.id, "backward", "before"), call)

    def _settle(self, call: Call) -> None:
        """A gradient that is a sum needs its statistics taken before its terms are evicted."""
        store = self.recording.store
        if store.used > store.budget // 4:
            with Quiet():
                for value in call.inputs():
                    if (total := grad_in(self.recording, call, value)) and total.copy is None:
                        total.summary()

    def _note_hook(self, op: Call, flow: Flow) -> None:
        """Torch wraps a hooked module's inputs and outputs in nodes that change nothing unless the hook does."""
        pairs = zip(flow.arrived, flow.sent)
        if all(new is old or (new and old and new.storage == old.storage) for old, new in pairs):
            return
        made_by = [self.recording.get(value.producer) for value in op.inputs()]
        for call in (outer for start in [*made_by, op] for outer in self.recording.stack(start)):
            inside = self.recording.within(op.id, call)
            module = self.recorder.callables.get(call.id)
            if (
                call.kind == "module"
                and module is not None
                and has_backward_hooks(module)
                and (inside or module._backward_pre_hooks)
            ):
                call.note(f"your backward hook replaced {'grad_in' if inside else 'grad_out'}")
                return
