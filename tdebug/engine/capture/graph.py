"""Copies the autograd graph into the recording as it grows, and says which call made each node."""

import bisect
import weakref
from collections import defaultdict
from collections.abc import Callable, Container
from threading import get_ident
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from tdebug.engine.capture import anchors
from tdebug.engine.capture.tracker import Tracker
from tdebug.recording.log import Call, Node, Projection, Recording, Use
from tdebug.recording.values import Edge, Value
from tdebug.tensors import internals
from tdebug.tensors.internals import AccumulateGrad, next_sequence_number

MARK_LIMIT = 1 << 16
_KEY = "tdebug"


class TracedNode(Node, kw_only=True, gc=False):
    height: int = 0  # The length of the longest chain of nodes behind it.
    announced: bool = False  # Whether it has a pre-hook, which only a node that may be stopped at needs.


Hook = Callable[[Any, TracedNode], tuple[Any, ...]]  # Returns the handles of the hooks that it puts on a node.


def traced_node(function: Any) -> Node | None:
    """The record of one of torch's nodes, from whichever recording saw it last."""
    node: Node | None = function.metadata.get(_KEY)
    return node


class GraphTracer:
    """Every method needs `unobserved` or `Quiet`. A "function" is one of torch's own nodes."""

    def __init__(self, recording: Recording, tracker: Tracker, hook: Hook, step: int, since: int) -> None:
        self._recording, self._tracker, self._hook = recording, tracker, hook
        # For each thread, the call that was running from each autograd sequence number on.
        self._marks: dict[int, tuple[list[int], list[Call | None]]] = defaultdict(lambda: ([], []))
        self._marks[get_ident()] = [since], [None]
        self._next = 0
        self._values: dict[Edge, Value] = {}
        self._leaf_hooks: list[Any] = []
        self._leaf_nodes: dict[int, TracedNode] = {}  # By the tensor's id.
        self.leaves: dict[int, Tensor] = {}  # By the node's id.
        self.functions: dict[int, Any] = {}  # They keep activations alive, so they are held briefly.
        self.unrecorded: set[int] = set()  # Calls whose nodes are left alone.
        self.ignores_loss = False  # Whether the nodes made between roots are too.
        self.step = step

    def mark(self, running: Call | None) -> int:
        """Nodes made from now on belong to this call. Returns the sequence number of the next."""
        numbers, calls = self._marks[get_ident()]
        number = next_sequence_number()
        if numbers and numbers[-1] == number:
            calls[-1] = running
        else:
            numbers.append(number)
            calls.append(running)
        return number

    def next_step(self, step: int) -> None:
        self.step = step
        self.leaves, self._leaf_nodes, self._values = {}, {}, {}
        for marks in list(self._marks.values()):
            del marks[0][:-MARK_LIMIT], marks[1][:-MARK_LIMIT]
        self.release()

    def release(self) -> None:
        """Let go of torch's nodes. A leaf's node may outlive the graph, as it does under DDP, so unhook those."""
        self.functions = {}
        while self._leaf_hooks:
            self._leaf_hooks.pop().remove()

    def forget_leaves(self, ids: Container[int]) -> None:
        self.leaves = {node: tensor for node, tensor in self.leaves.items() if id(tensor) not in ids}
        self._leaf_nodes = {key: node for key, node in self._leaf_nodes.items() if key not in ids}
        self.functions = {}

    def grad_reader(self, leaf: int, transposed: bool) -> Callable[[], Tensor | None]:
        """Reads a leaf's `.grad` for the rest of this step, and holds nothing."""
        myself = weakref.ref(self)

        def read() -> Tensor | None:
            tracer = myself()
            tensor = tracer.leaves.get(leaf) if tracer else None
            gradient = None if tensor is None else tensor.grad
            return gradient.t() if transposed and gradient is not None else gradient

        return read

    def link(self, value: Value, tensor: Tensor, op: Call | None) -> None:
        """Give the value its place in the graph. Nodes not seen before belong to `op`, if there is one."""
        try:
            function = tensor.grad_fn
        except RuntimeError:  # One of `chunk`'s outputs, after a write to its base. Using it will raise too.
            return
        if function is None and (base := internals.view_base(tensor)) is not None and base.requires_grad:
            return  # It was made with grad off, perhaps by a Function that has yet to return.
        if not value.layout.requires_grad:
            value.layout = replace(value.layout, requires_grad=True)
        if function is None:
            value.edge = self._leaf(tensor, value).id, 0
            return
        node = self.known(function)
        if node is None:
            node = self._discover(function, op.id) if op else self._discover_untraced(function, value)
        edge = value.edge = node.id, tensor.output_nr
        if not edge[1]:
            node.shape = value.layout.shape
        self._values[edge] = value
        if not self._tracker.watching:
            self.functions[node.id] = function

    def overwritten(self, view: Value, base: Tensor) -> None:
        """A write to a view reroutes its gradient through its base, so tell the view where to find it."""
        rewrite = self.known(base.grad_fn) if base.grad_fn is not None else None
        value: Value | None = view
        while rewrite and value and value.edge and value.layout.stride and value.edge not in rewrite.inputs[:1]:
            layout = value.layout
            assert layout.stride is not None
            cut = Projection(base.stride(), layout.shape, layout.stride, layout.offset - int(base.storage_offset()))
            if node := self._recording.nodes.get(value.edge[0]):
                node.uses.append(Use(value.edge[1], rewrite.id, 0, cut))
            maker = self._recording.get(value.producer)
            value = next((v for v in maker.inputs() if v.storage == view.storage), None) if maker else None

    def known(self, function: Any) -> TracedNode | None:
        node: TracedNode | None = function.metadata.get(_KEY)
        return node if node is not None and self._recording.nodes.get(node.id) is node else None

    def _leaf(self, tensor: Tensor, value: Value | None) -> TracedNode:
        node = self._leaf_nodes.get(id(tensor))
        if node is None:
            value = value or self._tracker.current(tensor) or self._tracker.capture(tensor, None)
            number = self._next = self._next + 1
            node = TracedNode(
                id=number, name="AccumulateGrad", call=None, shape=value.layout.shape, leaf=value, step=self.step
            )
            self._recording.nodes[number] = self._leaf_nodes[id(tensor)] = node
            self.leaves[number], value.edge = tensor, (number, 0)
        return node

    def _discover_untraced(self, function: Any, value: Value) -> TracedNode:
        owner, opaque = self._owner(function)
        if opaque:
            return self._add(function, (), (), owner.id if owner else None)
        if owner and owner.opaque:
            return self._discover(function, owner.id, bounded=True)
        op = self._untraced_op(function, owner, value)
        node = self._discover(function, op.id, bounded=True)
        op.args = tuple(filter(None, (self._value_at(edge) for edge in node.inputs if edge)))
        return node

    def _discover(self, function: Any, call: int, bounded: bool = False) -> TracedNode:
        """Add a function and all that lies behind it, inputs first. If `bounded`, stop at what is to be left alone."""
        nodes, parents = self._recording.nodes, function.next_functions
        waiting = []
        while True:
            sources = []
            for parent, _ in reversed(parents):
                source = None
                if parent is not None and type(parent) is not AccumulateGrad:
                    source = parent.metadata.get(_KEY)
                    if source is None or nodes.get(source.id) is not source:
                        waiting.append((function, parents))
                        function = parent
                        parents = () if bounded and self._owner(parent)[1] else parent.next_functions
                        break
                sources.append(source)
            else:
                node = self._add(function, parents, sources, call)
                if not waiting:
                    return node
                node.shape = internals.output_shape(function)
                function, parents = waiting.pop()

    def _add(self, function: Any, parents: Any, sources: Any, call: int | None) -> TracedNode:
        """`sources` has the node of each parent that is no leaf, last first."""
        inputs: list[Edge | None] = []
        uses, height = [], 0
        for parent, output in parents:
            source = sources.pop()
            if source is None:
                if parent is None:
                    inputs.append(None)
                    continue
                source = self._accumulator(parent)
            if source.height >= height:
                height = source.height + 1
            uses.append((source, output, len(inputs)))
            inputs.append((source.id, output))
        number = self._next = self._next + 1  # Only now, as a leaf may have taken one.
        for source, output, slot in uses:
            source.uses.append(Use(output, number, slot))
        name = type(function).__name__
        node = TracedNode(
            id=number, name=name, call=call, inputs=tuple(inputs), opaque=not parents, step=self.step, height=height
        )
        self._recording.nodes[number] = function.metadata[_KEY] = node
        self._hook(function, node)
        if height > anchors.SPACING:
            anchors.anchor(function, parents)
        return node

    def _accumulator(self, function: Any) -> TracedNode:
        tensor = function.variable
        node = self._leaf_nodes.get(id(tensor)) or self._leaf(tensor, None)
        if internals.tensor_hooks(tensor) and not node.announced:  # To see what the user's hook makes of the gradient.
            node.leaf.hooked = True
            self._leaf_hooks += self._hook(function, node)
        return node

    def _value_at(self, edge: Edge) -> Value | None:
        leaf: Value | None = self._recording.nodes[edge[0]].leaf
        return leaf or self._values.get(edge)

    def _owner(self, function: Any) -> tuple[Call | None, bool]:
        """The module call that made a node that no traced op made, and whether to leave what is behind it alone."""
        numbers, calls = self._marks[get_ident()]
        place = bisect.bisect_right(numbers, internals.sequence_number(function)) - 1
        if place < 0 or _KEY in function.metadata:  # It is older than the recording.
            return None, True
        marked = calls[place]
        owner = self._recording.get(marked.id) if marked else None
        return owner, owner.id in self.unrecorded if owner else self.ignores_loss

    def _untraced_op(self, function: Any, parent: Call | None, value: Value) -> Call:
        """A row for what the function mode does not see: a custom Function, a scripted or compiled function."""
        name = type(function).__name__.rstrip("0123456789").removesuffix("Backward")
        near = self._recording.get(value.producer) or parent
        place = (near.file, near.line) if near else (None, None)
        op = self._recording.begin("op", name, parent.module if parent else None, parent, self.step, *place)
        op.result, op.done, op.opaque = value, True, True
        op.note("compiled region" if name == "CompiledFunction" else "known only by its autograd node")
        if value.producer is None:
            value.producer = op.id
        return op
