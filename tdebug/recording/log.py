"""The recording itself. Only `Value.source` refers to the program's objects, so a file can stand in for a run.

Records refer to each other by number, so there are no cycles, and the commonest ones stay out of Python's collector.
"""

import heapq
import itertools
import linecache
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from tdebug.protocol.profile import Shortage
from tdebug.protocol.views import Phase, Span, When
from tdebug.recording import statements
from tdebug.recording.labels import Labels
from tdebug.recording.lines import Lines, Visit
from tdebug.recording.store import Store
from tdebug.recording.structure import leaves, values_in
from tdebug.recording.values import Edge, Value

CALL_LIMIT = 1_000_000


class ModuleInfo(Struct, kw_only=True):
    path: str
    root: str  # The class of the outermost module that holds it.
    classes: tuple[str, ...]  # Its own class first, then its bases.
    builtin: bool = False  # Whether torch wrote its `forward`.
    callable: bool = True  # False for a container such as ModuleList.
    registered: bool = True
    arguments: tuple[str, ...] = ()  # The names of `forward`'s positional parameters.
    file: str = ""  # Where `forward` is defined.
    line: int = 0
    settings: str = ""
    slots: tuple[str, ...] = ()  # Its other paths, if it is registered more than once.


class Call(Struct, gc=False):
    """A module call, a tensor op, or an ATen call inside an op. Arguments and results are frozen structures."""

    id: int
    kind: Literal["module", "op", "aten"]
    name: str  # A module's path or an op's name.
    module: ModuleInfo | None  # For an op, the module whose call it is in.
    parent: int | None
    depth: int
    step: int
    file: str | None  # The user's line that made the call.
    line: int | None
    args: Any = ()
    kwargs: Any = None
    received: Any = None  # The positional arguments after the user's pre-hooks, if those changed them.
    result: Any = None
    state: Any = None  # A module's own parameters and buffers by name, as the call found them.
    children: list[int] | None = None
    done: bool = False
    leaf: bool = True
    training: bool = False
    grad_enabled: bool = True
    autocast: bool = False
    thread: int = 0
    error: str = ""
    edited: bool = False
    in_place: bool = False  # An op that wrote to its first output.
    scales_loss: bool = False  # GradScaler's multiplication.
    opaque: bool = False  # Only its inputs and outputs were recorded.
    incomplete: bool = False  # It was only watched, at least at first, so calls inside it went unrecorded.
    repeat: int | None = None  # The call that repeated this one, to record inside it.
    skimmed_after: bool = False  # Later calls from its line were skimmed, and so are not in the log.
    notes: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        if self.kind != "module" or self.module is None:
            return self.name
        return self.name or self.module.classes[0]

    @property
    def path(self) -> str:
        """The path of its module; empty for the root and outside any module."""
        return self.module.path if self.module else ""

    def named_arguments(self) -> list[tuple[str, Any]]:
        names = self.module.arguments if self.kind == "module" and self.module else ()
        named = [(names[n] if n < len(names) else f"args[{n}]", part) for n, part in enumerate(self.args)]
        return [leaf for name, part in [*named, *(self.kwargs or {}).items()] for leaf in leaves(part, name)]

    def inputs(self) -> list[Value]:
        return values_in((self.args, self.kwargs))

    def outputs(self) -> list[Value]:
        return values_in(self.result)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes += (text,)


class Projection(Struct, frozen=True):
    """How to cut a view's gradient out of its base's."""

    base_stride: tuple[int, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class Use(Struct, gc=False):
    """One of a node's outputs, going into a slot of another node."""

    output: int
    node: int
    slot: int
    projection: Projection | None = None


class Flow(Struct, gc=False):
    """The gradients that reached a node in one pass, and those that it sent on. A slot with none holds None."""

    arrived: Sequence[Any]
    sent: Sequence[Any] = ()


class Node(Struct, kw_only=True, gc=False):
    id: int  # A node's inputs have lower ids.
    name: str
    call: int | None
    inputs: Sequence[Edge | None] = ()
    uses: list[Use] = []
    shape: tuple[int, ...] | None = None
    leaf: Any = None  # The Value whose gradient it accumulates.
    opaque: bool = False  # What lies behind it was not recorded.
    flows: dict[int, Flow] = {}
    step: int = 0


class Pass(Struct, kw_only=True):
    """One backward pass."""

    id: int
    label: str
    seeds: list[tuple[Edge, Any]] = []
    loss: Any = None
    adhoc: bool = False  # Asked for by `backward EXPR`; no part of the run.
    guessed: bool = False  # The seeds are random, as no loss was given.
    done: bool = False
    file: str | None = None
    line: int | None = None
    step: int | None = None  # None in a file from the first release.


class Event(Struct, gc=False):
    """A place where the program could stop."""

    call: int
    phase: Phase
    when: When
    node: int | None = None
    starts_line: bool = False


class Failure(Struct, kw_only=True):
    """An exception that has ended the program, or that it has stopped at."""

    type: str
    message: str
    call: int | None = None  # The innermost call that it left.
    node: int | None = None  # In backward, the node that raised.
    file: str | None = None
    line: int | None = None
    traceback: str = ""
    cause: Literal["", "device", "out_of_memory"] = ""  # "device": the device has failed, and cannot be used again.
    exact: bool = True  # False if an earlier kernel may have caused it, as a device reports its errors late.
    unreduced: list[str] = []  # The parameters whose gradients DistributedDataParallel was still waiting for.
    span: Span | None = None
    asked: int | None = None  # The bytes that the allocator refused.
    shortage: Shortage | None = None
    own_bytes: int = 0  # What tdebug held on devices.


class Model(Struct, kw_only=True):
    """A root module's parts, in the order of their definition."""

    name: str
    modules: list[ModuleInfo]
    parameters: dict[str, Any]


class Recording:
    def __init__(self, budget: int, first_call: int = 0) -> None:
        self.store = Store(budget)
        self.calls: dict[int, Call] = {}
        self.top_level: list[int] = []
        self.nodes: dict[int, Node] = {}
        self.events: list[Event] = []
        self.lines, self.labels = Lines(), Labels()
        self.passes: list[Pass] = []
        self.models: list[Model] = []
        self.failure: Failure | None = None
        self.guessed_inputs = False
        self.loss: Value | None = None  # An opened model's loss, if it could not be back-propagated.
        self.next_call = first_call
        self.dropped = 0
        self.structure_version = 0  # Goes up when calls are added or removed anywhere but at the end.
        self.adhoc_pass: Pass | None = None  # While set, its gradients are shown in place of the run's.
        self.sums: dict[Any, Value] = {}
        self.sources: dict[str, list[str]] = {}
        self._parsed: dict[str | None, statements.Source] = {}

    def begin(
        self,
        kind: Literal["module", "op", "aten"],
        name: str,
        module: ModuleInfo | None,
        parent: Call | None,
        step: int,
        file: str | None,
        line: int | None,
    ) -> Call:
        number = self.next_call
        self.next_call = number + 1
        if parent is None:
            self.top_level.append(number)
            call = self.calls[number] = Call(number, kind, name, module, None, 0, step, file, line)
            return call
        if parent.children is None:
            parent.children = [number]
        else:
            parent.children.append(number)
        if kind == "module":
            parent.leaf = False
        call = self.calls[number] = Call(number, kind, name, module, parent.id, parent.depth + 1, step, file, line)
        return call

    def forget_calls_from(self, first: int) -> None:
        """Take back whole top-level calls, made since `next_call` was `first`."""
        for number in range(first, self.next_call):
            self.calls.pop(number, None)
        self.top_level = [call for call in self.top_level if call < first]
        self.nodes = {number: node for number, node in self.nodes.items() if node.call is None or node.call < first}

    def retract(self, call: Call) -> None:
        """Take back a call that turned out to be no tensor op."""
        if self.events and self.events[-1].call == call.id:
            self.events.pop()
        del self.calls[call.id]
        siblings = self.top_level if call.parent is None else self.calls[call.parent].children or []
        if siblings[-1] == call.id:
            siblings.pop()
        else:
            siblings.remove(call.id)
        if self.next_call == call.id + 1:
            self.next_call = call.id

    def get(self, call: int | None) -> Call | None:
        return None if call is None else self.calls.get(call)

    def latest_pass(self) -> Pass | None:
        """Of the program's own."""
        return next((each for each in reversed(self.passes) if not each.adhoc), None)

    def step_of(self, backward_pass: Pass) -> int | None:
        if backward_pass.step is not None:
            return backward_pass.step
        nodes = (self.nodes.get(edge[0]) for edge, _ in backward_pass.seeds)
        return next((node.step for node in nodes if node), None)

    def has_pass_in(self, step: int) -> bool:
        return any(not each.adhoc and self.step_of(each) == step for each in self.passes)

    def children(self, call: Call) -> list[Call]:
        return [self.calls[child] for child in call.children or ()]

    def stack(self, call: Call | None) -> Iterator[Call]:
        """The call and those around it, innermost first."""
        while call is not None:
            yield call
            call = self.get(call.parent)

    def module_call(self, call: Call | None) -> Call | None:
        return next((outer for outer in self.stack(call) if outer.kind == "module"), None)

    def within(self, call: int | None, outer: Call) -> bool:
        inner = self.get(call)
        while inner is not None and inner.depth > outer.depth:
            inner = self.get(inner.parent)
        return inner is outer

    def source_lines(self, file: str | None) -> list[str]:
        if file and file not in self.sources:
            self.sources[file] = [line.rstrip("\r\n") for line in linecache.getlines(file)]
        return self.sources.get(file or "", [])

    def syntax(self, file: str | None) -> statements.Source:
        if file not in self._parsed:
            self._parsed[file] = statements.parse("\n".join(self.source_lines(file)))
        return self._parsed[file]

    def places(self) -> Sequence[Event | Visit]:
        """The events and the lines, in the order in which the program came to them."""
        visits: Any = ((each.position, each) for each in self.lines.visits.values() if each.position is not None)
        merged = heapq.merge(visits, enumerate(self.events), key=lambda entry: entry[0])
        return [place for _, place in merged] if self.lines.visits else self.events

    def source(self, file: str | None, line: int | None) -> str:
        lines = self.source_lines(file)
        return lines[line - 1].strip() if line and 0 < line <= len(lines) else ""

    def drop_oldest(self) -> None:
        """Forget a tenth of the calls, sparing those that still have calls inside them."""
        oldest = list(itertools.islice(self.calls.values(), len(self.calls) // 10))
        for call in reversed(oldest):
            if call.children:
                call.children = [child for child in call.children if child in self.calls]
            if call.done and not call.children:
                del self.calls[call.id]
                self.dropped += 1
        self.top_level = [call for call in self.top_level if call in self.calls]
        self.events[:] = [event for event in self.events if event.call in self.calls]
        # A leaf belongs to no call. Those of the oldest step that is left may be used again.
        step = next(iter(self.calls.values())).step
        self.nodes = {
            number: node
            for number, node in self.nodes.items()
            if node.call in self.calls or (node.leaf and node.step >= step)
        }
        self.sums.clear()
        self.lines = Lines()
        self.structure_version += 1
