"""Version 1 of a file's index, kept apart from the structs in memory so that those are free to change.

Never rename, retype or reorder a field here, nor change a default. A new field goes last and has a default; readers
skip those that they do not know. Anything else needs a new version. Values and modules go by their places in the lists.
"""

from typing import Any, Literal

from msgspec import Struct, field

from tdebug.recording.steps import ROW

Frozen = Any  # Nested arguments, as `nesting.pack` writes them.
Shape = tuple[int, ...]
Edge = tuple[int, int]
Span = tuple[int, int, int, int]


class Block(Struct, array_like=True, gc=False):
    """A run of bytes in the `data` tensor."""

    start: int
    size: int
    crc32: int


class View(Struct, array_like=True, gc=False):
    """Where a value's elements lie in a block. Stride and offset count elements."""

    block: int
    dtype: str
    shape: Shape
    stride: Shape
    offset: int


class Layout(Struct, array_like=True, gc=False):
    shape: Shape
    dtype: str
    device: str
    stride: Shape | None
    offset: int
    itemsize: int
    requires_grad: bool
    kind: str


class Stats(Struct, array_like=True, gc=False):
    min: int | float | None
    max: int | float | None
    mean: float | None
    std: float | None
    norm: float | None
    zeros: int
    nan: int
    inf: int
    note: str


class Value(Struct, omit_defaults=True, gc=False):
    layout: Layout
    storage: int = 0
    producer: int | None = None
    edge: Edge | None = None
    name: str = ""
    note: str = ""
    hooked: bool = False
    stats: Stats | None = None
    ends: tuple[float, float] | None = None
    view: View | None = None
    missing: str = ""  # Why there is no view.


class Module(Struct):
    path: str
    root: str
    classes: tuple[str, ...]
    builtin: bool
    callable: bool
    registered: bool
    arguments: tuple[str, ...]
    file: str
    line: int
    settings: str
    slots: tuple[str, ...] = ()


class Call(Struct, omit_defaults=True, gc=False):
    id: int
    kind: Literal["module", "op", "aten"]
    name: str
    depth: int
    module: int | None = None
    parent: int | None = None
    step: int = 0
    file: str | None = None
    line: int | None = None
    args: Frozen = None
    kwargs: Frozen = None
    received: Frozen = None
    result: Frozen = None
    state: Frozen = None
    children: list[int] | None = None
    done: bool = True
    leaf: bool = True
    training: bool = False
    grad_enabled: bool = True
    autocast: bool = False
    thread: int = 0
    error: str = ""
    edited: bool = False
    in_place: bool = False
    opaque: bool = False
    repeat: int | None = None
    notes: tuple[str, ...] = ()
    scales_loss: bool = False
    incomplete: bool = False
    skimmed_after: bool = False


class Projection(Struct, array_like=True, gc=False):
    base_stride: Shape
    shape: Shape
    stride: Shape
    offset: int


class Node(Struct, gc=False):
    id: int
    name: str
    call: int | None
    inputs: list[Edge | None]
    uses: list[tuple[int, int, int, Projection | None]]  # Output, node, slot.
    shape: Shape | None
    leaf: int | None
    opaque: bool
    flows: dict[int, tuple[list[int | None], list[int | None]]]  # By pass: what arrived, and what was sent.
    step: int = 0


class Pass(Struct):
    id: int
    label: str
    seeds: list[tuple[Edge, int]]
    loss: int | None
    adhoc: bool = field(name="aside")
    guessed: bool
    done: bool
    file: str | None
    line: int | None
    step: int | None = None


class Event(Struct, array_like=True, gc=False):
    call: int
    phase: Literal["forward", "backward", "done"]
    when: Literal["before", "after"]
    node: int | None
    starts_line: bool


class Failure(Struct):
    type: str
    message: str
    call: int | None
    node: int | None
    file: str | None
    line: int | None
    traceback: str
    cause: Literal["", "device", "out_of_memory"] = ""
    exact: bool = True
    unreduced: list[str] = []
    span: Span | None = None
    asked: int | None = None
    own_bytes: int = 0


class Activation(Struct, gc=False):
    id: int
    function: str
    file: str
    line: int
    call: int | None
    caller: int | None
    indirect: bool
    is_forward: bool
    joined: bool
    variables: dict[str, Frozen]
    visits: list[int]
    done: bool


class Visit(Struct, array_like=True, gc=False):
    id: int
    activation: int
    line: int
    last_line: int
    position: int | None
    changes: dict[str, Frozen]
    deleted: tuple[str, ...]
    shown: tuple[str, ...]
    calls: dict[int, Span | None]
    op_lines: tuple[int, ...]
    callees: list[int]
    ends_loop: bool
    done: bool


class Model(Struct):
    name: str
    modules: list[int]
    parameters: dict[str, int]


class Finding(Struct):
    kind: str
    severity: Literal["error", "warning", "note"]
    module: str | None
    file: str | None
    line: int | None
    message: str
    hint: str
    root: str | None
    call: int | None
    op: str | None
    step: int
    rank: int | None
    source: str
    classes: tuple[str, ...]
    details: list[str]
    consequences: "list[Finding]"
    sample: int | None = None
    dataset_index: int | None = None


class Curve(Struct):
    metric: str
    name: str
    readings: list[tuple[int, float]]  # Step and figure.
    thinned_until: int


class Layer(Struct, array_like=True):
    root: str
    module: str
    parameter: str  # Empty for a module's output.
    classes: tuple[str, ...]
    estimated: bool


class Sample(Struct):
    step: int
    jump: float
    figures: dict[str, bytes]  # By metric: a little-endian float32 for each layer in turn, or -1 if it has none.


class Mark(Struct):
    step: int
    target: int | None  # The step that the run was rolled back to. None if it only skipped an update.


class Timeline(Struct):
    curves: list[Curve]
    layers: list[Layer]
    samples: list[Sample]
    notes: list[str]
    asynchronous: bool
    marks: list[Mark] = []

    def __post_init__(self) -> None:
        sizes = (len(row) for sample in self.samples for row in sample.figures.values())
        if any(size % 4 or size > 4 * len(self.layers) for size in sizes):
            raise ValueError("a sample of the timeline does not fit its layers")


class Fingerprints(Struct):
    rows: bytes  # A `steps.ROW` for each step from 0.
    final: tuple[int, int] | None  # Of the parameters and the buffers, as the script ended.
    cut_short: bool  # Whether the run had steps after these.

    def __post_init__(self) -> None:
        if len(self.rows) % ROW.itemsize:
            raise ValueError("the fingerprints end in part of a step")


MODEL_SEPARATOR = "  "  # Between the name, mode, device and dtype in `Scene.model`.


class Scene(Struct, kw_only=True):
    """Where the program stood, and what the screen said about it."""

    target: str = ""
    model: str = ""
    rank: int | None = None
    step: int = 0
    notes: list[str] = []
    guesses: list[str] = []
    reason: Literal["step", "fault", "end"] = "end"
    message: str = ""
    line: tuple[str, int] | None = None  # The user's file and line, for a stop that is at no call's hook.
    last_root: int | None = None  # Forward ends after this call.
    losses: list[tuple[int, float, float, float]] = []  # Step, least, greatest and last.
    gradient_norms: list[tuple[int, float, float, float]] = []
    timeline: Timeline | None = None
    fingerprints: Fingerprints | None = None
    visit: int | None = None  # For a stop at a line.
    classes: list[str] = []
    vocabulary: list[str] = []
    line_ended: bool = False
    frames: list[int] = []  # The visits that were running, innermost first.
    parameters: int = 0


class Index(Struct, kw_only=True):
    blocks: list[Block]
    values: list[Value]
    modules: list[Module]
    calls: list[Call]
    top: list[int]
    nodes: list[Node]
    events: list[Event]
    passes: list[Pass]
    models: list[Model]
    sums: list[tuple[list[tuple[int, Projection | None]], int]]  # Gradients whose terms are gone: terms, and total.
    failure: Failure | None
    guessed_inputs: bool
    loss: int | None
    dropped: int
    sources: dict[str, list[str]]
    findings: list[Finding] | None
    scene: Scene
    event: Event | None
    fault: Finding | None
    extras: dict[str, int]
    checked: list[str] = []  # The kinds of finding that were looked for.
    skipped: list[tuple[str, str]] = []  # Those that were not, each with the reason.
    activations: list[Activation] = []
    visits: list[Visit] = []
