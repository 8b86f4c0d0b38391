"""Follows a backward pass through hooks on its nodes, and turns it into module events.

Autograd runs nodes in the reverse of the order in which they were made. So a call begins when the first node inside
it is about to run, and has ended once a node outside it is.
"""

from collections.abc import Callable

from torch import Tensor

from tdebug.engine.capture.recorder import Recorder
from tdebug.recording.gradients import grad_in, grad_out
from tdebug.recording.log import Call, Event, Flow, Node, Pass
from tdebug.recording.values import Value
from tdebug.tensors import internals

Gradients = tuple[Tensor | None, ...]
UNCOPIED_BYTES = 1 << 20  # A parameter's gradient of this size or more is read from `.grad`.


class BackwardTracer:
    """One backward pass. Its hooks may run on any thread."""

    def __init__(
        self,
        recorder: Recorder,
        backward_pass: Pass,
        emit: Callable[[Event, Call], None],
        *,
        accumulates: bool = False,
        inspected: bool = True,
    ) -> None:
        """`accumulates` says that the pass fills `.grad`, and `inspected` that somebody is likely to look at it."""
        self.recorder, self.recording, self.backward_pass = recorder, recorder.recording, backward_pass
        self._emit, self._accumulates, self._inspected = emit, accumulates, inspected
        self.node: Node | None = None  # The one that is running, or about to.
        self.arriving: Gradients = ()  # Its gradients, which `set` may replace.
        self._open: list[Call] = []
        self._identities = list(recorder.identities)
        self._parent: int | None = -1
        self._line: tuple[str | None, int | None] | None = None

    def keep(self, gradient: Tensor) -> Value:
        tracker = self.recorder.tracker
        return tracker.current(gradient) or tracker.capture(gradient, None)

    def before(self, node: Node, gradients: Gradients) -> Gradients | None:
        with internals.unobserved():
            arrived = [None if gradient is None else self.keep(gradient) for gradient in gradients]
        node.flows[self.backward_pass.id] = Flow(tuple(arrived))
        self.node, self.arriving = node, gradients
        call = self.recording.calls.get(node.call)  # type: ignore[arg-type]
        if call is not None:
            if self._identities and self._identities[-1].id > call.id:
                self._cross_identities(call.id)
            parent = call.id if call.kind == "module" else call.parent
            if parent != self._parent:
                self._move_to(self.recording.get(parent))
        edited, self.arriving = self.arriving, ()
        return None if edited is gradients else edited

    def after(self, node: Node, sent: Gradients) -> Gradients | None:
        flow = node.flows[self.backward_pass.id]
        if not node.opaque:
            with internals.unobserved():
                kept = []
                for slot, gradient in enumerate(sent):
                    kept.append(None if gradient is None else self._keep_sent(gradient, node, slot))
            flow.sent = tuple(kept)
        self.node = None
        if call := self.recording.calls.get(node.call):  # type: ignore[arg-type]
            if node.name == "BackwardHookFunctionBackward":
                self._note_hook(call, flow)
            line = call.file, call.line
            starts_line, self._line = line != self._line, line
            self._emit(Event(call.id, "backward", "after", node.id, starts_line), call)
        return None

    def finish(self) -> None:
        self._cross_identities(-1)
        self._move_to(None)
        self.backward_pass.done = True

    def _keep_sent(self, gradient: Tensor, node: Node, slot: int) -> Value:
        large = self._accumulates and type(gradient) is Tensor and internals.dense_bytes(gradient) >= UNCOPIED_BYTES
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

    def _cross_identities(self, down_to: int) -> None:
        while self._identities and self._identities[-1].id > down_to:
            call = self._identities.pop()
            if call.id in self.recording.calls and any(grad_out(self.recording, call, v) for v in call.outputs()):
                self._move_to(call)

    def _move_to(self, target: Call | None) -> None:
        self._parent = target.id if target else None
        opened, entering = self._open, []
        while target is not None and not (target.depth < len(opened) and opened[target.depth] is target):
            entering.append(target)
            target = self.recording.get(target.parent)
        while len(opened) > (target.depth + 1 if target else 0):
            call = opened.pop()
            if self._inspected:
                self._summarize_sums(call)
            self._emit(Event(call.id, "backward", "after"), call)
        for call in reversed(entering):
            opened.append(call)
            self._emit(Event(call.id, "backward", "before"), call)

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
