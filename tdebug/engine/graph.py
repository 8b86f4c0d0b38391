"""Copies the autograd graph into the recording as it grows, and says which call made each node."""

import bisect
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tdebug.engine import anchors
from tdebug.engine.tracker import Tracker
from tdebug.recording.log import Call, Node, Projection, Recording, Use
from tdebug.recording.values import Edge, Value
from tdebug.tensors import internals

MARK_LIMIT = 1 << 16
_KEY = "tdebug"
Hook = Callable[[Any, Node], list[Any]]  # Returns the handles of the hooks that it puts on a node.


class GraphTracer:
    """Every method needs `Quiet`."""

    def __init__(self, recording: Recording, tracker: Tracker, hook: Hook, since: int) -> None:
        self._recording, self._tracker, self._hook = recording, tracker, hook
        # For each thread, the call that was running from each autograd sequence number on.
        self._marks: dict[int, tuple[list[int], list[Call | None]]] = {threading.get_ident(): ([since], [None])}
        self._next = 0
        self._values: dict[Edge, Value] = {}
        self.leaves: dict[int, tuple[Tensor, Node]] = {}
        self.live: dict[int, Any] = {}  # Torch's own nodes. They keep activations alive, so hold them briefly.
        self.unrecorded: set[int] = set()  # Calls whose nodes are left alone, to keep watching cheap.
        self._leaf_hooks: list[Any] = []
        self.step = 0

    def mark(self, running: Call | None) -> int:
        numbers, calls = self._marks.setdefault(threading.get_ident(), ([], []))
        number = internals.next_sequence_number()
        if numbers and numbers[-1] == number:
            calls[-1] = running
        else:
            numbers.append(number)
            calls.append(running)
        return number

    def next_step(self, step: int) -> None:
        self.step = step
        self.leaves, self._values = {}, {}
        for marks in self._marks.values():
            del marks[0][:-MARK_LIMIT], marks[1][:-MARK_LIMIT]
        self.release()

    def release(self) -> None:
        """Let go of torch's nodes. A leaf's node may outlive the graph, as it does under DDP, so unhook those."""
        self.live.clear()
        while self._leaf_hooks:
            self._leaf_hooks.pop().remove()

    def link(self, value: Value, tensor: Tensor, op: Call | None) -> None:
        """Give the value its place in the graph. Nodes not seen before belong to `op`, if there is one."""
        try:
            function = tensor.grad_fn
        except RuntimeError:  # One of `chunk`'s outputs, after a write to its base. Using it will raise too.
            return
        base = internals.view_base(tensor) if function is None else None
        if base is not None and base.requires_grad:  # Made with grad off, perhaps by a Function that has yet to return.
            return
        value.layout.requires_grad = True
        if function is None:
            value.edge = self._leaf(tensor, value).id, 0
            return
        node = self._known(function) or self._discover(function, op, value)
        value.edge = node.id, tensor.output_nr
        if not value.edge[1]:
            node.shape = value.layout.shape
        self._values[value.edge] = value
        if not self._tracker.watching:
            self.live[node.id] = function

    def overwritten(self, view: Value, base: Tensor) -> None:
        """A write to a view reroutes its gradient through its base, so tell the view where to find it."""
        rewrite = self._known(base.grad_fn) if base.grad_fn is not None else None
        value: Value | None = view
        while rewrite and value and value.edge and value.layout.stride and value.edge not in rewrite.inputs[:1]:
            layout = value.layout
            assert layout.stride is not None
            cut = Projection(base.stride(), layout.shape, layout.stride, layout.offset - int(base.storage_offset()))
            if node := self._recording.nodes.get(value.edge[0]):
                node.uses.append(Use(value.edge[1], rewrite.id, 0, cut))
            maker = self._recording.get(value.producer)
            value = next((v for v in maker.inputs() if v.storage == view.storage), None) if maker else None

    def _known(self, function: Any) -> Node | None:
        node: Node | None = function.metadata.get(_KEY)
        return node if node is not None and self._recording.nodes.get(node.id) is node else None

    def _add(self, name: str, call: Call | None) -> Node:
        self._next += 1
        node = self._recording.nodes[self._next] = Node(
            id=self._next, name=name, call=call.id if call else None, step=self.step
        )
        return node

    def _leaf(self, tensor: Tensor, value: Value | None) -> Node:
        if id(tensor) not in self.leaves:
            node = self._add("AccumulateGrad", None)
            node.leaf = value or self._tracker.current(tensor) or self._tracker.capture(tensor, None)
            node.leaf.edge, node.shape = (node.id, 0), node.leaf.layout.shape
            self.leaves[id(tensor)] = tensor, node
        return self.leaves[id(tensor)][1]

    def _discover(self, start: Any, op: Call | None, value: Value) -> Node:
        owner, opaque = (op, False) if op else self._owner(start)
        traced = op is None and not opaque and not (owner and owner.opaque)
        if traced:
            owner = self._untraced_op(start, owner, value)
        waiting: list[tuple[Any, Any]] = [(start, None)]
        while True:
            function, parents = waiting.pop()
            if parents is None:
                if function is not start and self._known(function):
                    continue
                stop = opaque if function is start else op is None and self._owner(function)[1]
                parents = () if stop else function.next_functions
                fresh = [p for p, _ in parents if p is not None and not hasattr(p, "variable") and not self._known(p)]
                if fresh:
                    waiting += [(function, parents), *((parent, None) for parent in fresh)]
                    continue
            edges = [None if parent is None else (self._node(parent).id, number) for parent, number in parents]
            node = function.metadata[_KEY] = self._add(type(function).__name__, owner)
            node.inputs, node.opaque = edges, not parents
            for slot, edge in enumerate(edges):
                if edge:
                    self._recording.nodes[edge[0]].uses.append(Use(edge[1], node.id, slot))
            self._hook(function, node)
            if self._next > 4 * anchors.SPACING:
                anchors.anchor(function, parents)
            if function is start:
                if traced and owner:
                    owner.args = tuple(filter(None, (self._value_at(edge) for edge in edges if edge)))
                return node
            node.shape = internals.output_shape(function)

    def _node(self, function: Any) -> Node:
        if not hasattr(function, "variable"):
            known: Node = function.metadata[_KEY]
            return known
        node = self._leaf(function.variable, None)
        if internals.tensor_hooks(function.variable) and not node.uses:  # To see what the user's hook makes of it.
            node.leaf.hooked = True
            self._leaf_hooks += self._hook(function, node)
        return node

    def _value_at(self, edge: Edge) -> Value | None:
        leaf: Value | None = self._recording.nodes[edge[0]].leaf
        return leaf or self._values.get(edge)

    def _owner(self, function: Any) -> tuple[Call | None, bool]:
        """The module call that made a node that no traced op made, and whether to leave what is behind it alone."""
        numbers, calls = self._marks.get(threading.get_ident(), ([], []))
        place = bisect.bisect_right(numbers, internals.sequence_number(function)) - 1
        if place < 0 or _KEY in function.metadata:  # It is older than the recording.
            return None, True
        owner = calls[place] and self._recording.get(calls[place].id)  # type: ignore[union-attr]
        return owner, owner is not None and owner.id in self.unrecorded

    def _untraced_op(self, function: Any, parent: Call | None, value: Value) -> Call:
        """A row for what the function mode does not see: a custom Function, a scripted or compiled function."""
        name = type(function).__name__.rstrip("0123456789").removesuffix("Backward")
        near = self._recording.get(value.producer) or parent
        op = Call(
            id=self._recording.next_call, kind="op", name=name, module=parent.module if parent else None,
            parent=parent.id if parent else None, depth=parent.depth + 1 if parent else 0, step=self.step,
            file=near.file if near else None, line=near.line if near else None, result=value, done=True, opaque=True,
        )  # fmt: skip
        op.note("compiled region" if name == "CompiledFunction" else "known only by its autograd node")
        self._recording.add(op)
        if value.producer is None:
            value.producer = op.id
        return op
