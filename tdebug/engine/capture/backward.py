"""Follows a backward pass through hooks on its nodes, and turns it into module events.

Autograd runs nodes in the reverse of the order in which they were made. So a call begins when the first node inside
it is about to run, and has ended once a node outside it is.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tdebug.engine.capture.graph import TracedNode
from tdebug.engine.capture.recorder import Recorder
from tdebug.recording.gradients import grad_in, grad_out
from tdebug.recording.log import Call, Event, Flow, Node, Pass
from tdebug.recording.values import Value
from tdebug.tensors import internals

Gradients = tuple[Tensor | None, ...]
UNCOPIED_BYTES = 1 << 20  # A parameter's gradient of this size or more is read from `.grad`.
_UNCOPIED_ELEMENTS = UNCOPIED_BYTES // 16  # Fewer are too small in any dtype.
Judge = Callable[[Event, Call], None]  # Stops the program at an event, if there is a reason to.


class BackwardTracer:
    """One backward pass. Its hooks may run on any thread."""

    def __init__(
        self,
        recorder: Recorder,
        backward_pass: Pass,
        events: list[Event],
        *,
        accumulates: bool = False,
        inspected: bool = True,
    ) -> None:
        """`accumulates` says that the pass fills `.grad`, and `inspected` that somebody is likely to look at it."""
        self.recorder, self.recording, self.backward_pass = recorder, recorder.recording, backward_pass
        self._events, self._accumulates, self._inspected = events, accumulates, inspected
        self.node: Node | None = None  # The announced one that is running, or about to.
        self.arriving: Gradients = ()  # Its gradients, which `set` may replace.
        self.started: tuple[Any, Tensor | None] | None = None  # Torch's node that is running, and its first gradient.
        self._open: list[Call] = []
        self._identities = list(recorder.identities)
        self._parent: int | None = -1
        self._line: tuple[str | None, int | None] | None = None

    def keep(self, gradient: Tensor) -> Value:
        tracker = self.recorder.tracker
        return tracker.current(gradient) or tracker.capture(gradient, None)

    def before(self, node: Node, gradients: Gradients, judge: Judge | None) -> Gradients | None:
        with internals.unobserved():
            self._receive(node, gradients)
        self.node, self.arriving = node, gradients
        if call := self.recording.calls.get(node.call):  # type: ignore[arg-type]
            self._enter(call, judge)
        edited, self.arriving = self.arriving, ()
        return None if edited is gradients else edited

    def after(self, node: TracedNode, sent: Gradients, arrived: Gradients, judge: Judge | None) -> Gradients | None:
        """For a node that was not announced, this does the work of `before` too. It is too late to stop for that."""
        call, tracker = self.recording.calls.get(node.call), self.recorder.tracker  # type: ignore[arg-type]
        with internals.unobserved():
            if not node.announced:
                flow = self._receive(node, arrived)
                if call is not None:
                    self._enter(call, None)
            elif (flow := node.flows.get(self.backward_pass.id)) is None:  # type: ignore[assignment]
                return None
            if not node.opaque:
                kept: list[Value | None] = []
                for gradient in sent:
                    if gradient is None:
                        kept.append(None)
                    elif type(gradient) is Tensor and gradient.numel() >= _UNCOPIED_ELEMENTS:
                        kept.append(self._keep_large(gradient, node, len(kept)))
                    else:
                        kept.append(tracker.gradient(gradient, arrived))
                flow.sent = tuple(kept)
        self.node = None
        if call is not None:
            if node.name == "BackwardHookFunctionBackward":
                self._note_hook(call, flow)
            line = call.file, call.line
            self._events.append(event := Event(call.id, "backward", "after", node.id, line != self._line))
            self._line = line
            if judge is not None:
                judge(event, call)
        return None

    def finish(self, judge: Judge | None = None) -> None:
        self._cross_identities(-1, judge)
        self._move_to(None, judge)
        self.backward_pass.done = True

    def fail(self) -> None:
        """The pass has raised. If that was in a node that was not announced, it is now."""
        function, gradient = self.started or (None, None)
        node = self.recorder.graph.known(function) if function else None
        if node is None or node.announced:
            return
        self.before(node, (gradient,), None)
        if internals.output_count(function) > 1:  # The others are unknown, so they are added up from what was sent.
            del node.flows[self.backward_pass.id]

    def _receive(self, node: Node, gradients: Gradients) -> Flow:
        tracker = self.recorder.tracker
        kept = []
        for gradient in gradients:
            kept.append(None if gradient is None else tracker.gradient(gradient))
        flow = node.flows[self.backward_pass.id] = Flow(tuple(kept))
        return flow

    def _enter(self, call: Call, judge: Judge | None) -> None:
        """A node of this call is about to run."""
        if self._identities and self._identities[-1].id > call.id:
            self._cross_identities(call.id, judge)
        parent = call.id if call.kind == "module" else call.parent
        if parent != self._parent:
            self._move_to(self.recording.calls.get(parent), judge)  # type: ignore[arg-type]

    def _keep_large(self, gradient: Tensor, node: Node, slot: int) -> Value:
        large = self._accumulates and internals.dense_bytes(gradient) >= UNCOPIED_BYTES
        if large and (fetch := self._grad_reader(node, slot)):
            return self.recorder.tracker.capture_parameter_gradient(gradient, fetch)
        return self.keep(gradient)

    def _grad_reader(self, node: Node, slot: int) -> Callable[[], Tensor | None] | None:
        """How to read this gradient back from `.grad`, if it is all that `.grad` will hold."""
        target = self._sole_target(node, slot)
        transposed = target is not None and target.name == "TBackward0"
        if target is not None and transposed:
            target = self._sole_target(target, 0)
        graph = self.recorder.graph
        leaf = graph.leaves.get(target.id) if target else None
        if target is None or leaf is None or leaf.grad is not None or target.leaf.hooked:
            return None
        return graph.grad_reader(target.id, transposed)

    def _sole_target(self, node: Node, slot: int) -> Node | None:
        edge = node.inputs[slot] if slot < len(node.inputs) else None
        target = self.recording.nodes.get(edge[0]) if edge else None
        return target if target and len(target.uses) == 1 else None

    def _cross_identities(self, down_to: int, judge: Judge | None) -> None:
        while self._identities and self._identities[-1].id > down_to:
            call = self._identities.pop()
            if call.id in self.recording.calls and any(grad_out(self.recording, call, v) for v in call.outputs()):
                self._move_to(call, judge)

    def _move_to(self, target: Call | None, judge: Judge | None) -> None:
        self._parent = target.id if target else None
        opened, entering = self._open, []
        while target is not None and not (target.depth < len(opened) and opened[target.depth] is target):
            entering.append(target)
            target = self.recording.calls.get(target.parent)  # type: ignore[arg-type]
        staying = target.depth + 1 if target else 0
        while len(opened) > staying:
            call = opened.pop()
            if self._inspected:
                self._summarize_sums(call)
            self._events.append(event := Event(call.id, "backward", "after"))
            if judge is not None:
                judge(event, call)
        while entering:
            opened.append(call := entering.pop())
            self._events.append(event := Event(call.id, "backward", "before"))
            if judge is not None:
                judge(event, call)

    def _summarize_sums(self, call: Call) -> None:
        """A gradient that is a sum needs its statistics taken before its terms are evicted."""
        store = self.recording.store
        if store.used > store.budget // 4:
            with internals.Quiet():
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
            module = self.recorder.callable_of(call) if call.kind == "module" else None
            if module is not None and internals.has_backward_hooks(module):
                inside = self.recording.within(op.id, call)
                if inside or internals.backward_pre_hooks(module):
                    call.note(f"your backward hook replaced {'grad_in' if inside else 'grad_out'}")
                    return
