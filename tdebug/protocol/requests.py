"""What a front end may ask of the program. A request's type argument is the type of its reply.

`at` is the call that the request is about, or if it is negative, a visit to a line. None means the current one.
"""

from typing import Any, Generic, Literal, TypeVar, get_args

from msgspec import Struct

from tdebug.protocol.comparison import Comparison
from tdebug.protocol.meaning import EachRow, Prediction, Saliency, WhatIf
from tdebug.protocol.options import LoadOptions
from tdebug.protocol.profile import Profile
from tdebug.protocol.stacks import Stacks
from tdebug.protocol.tensors import Axes, Histogram, Picture, TensorInfo, Window
from tdebug.protocol.timeline import Curves, LayerMap, LayerMetric, Recoverable
from tdebug.protocol.views import (
    Breakpoint,
    CallDetail,
    CallLink,
    CallRows,
    CallStack,
    Diagnosis,
    Evaluation,
    GradientFlow,
    GraphRows,
    Origin,
    SourceText,
    Variables,
)

Reply = TypeVar("Reply")
Move = Literal[
    "step", "next", "layer", "stepi", "nextline", "stepline", "finish", "until", "continue", "backward",
    "back", "back_op", "back_line",
]  # fmt: skip


class Request(Struct, Generic[Reply], tag=True):
    @classmethod
    def reply_type(cls) -> Any:
        return get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]


class Resume(Request[None]):
    move: Move
    pattern: str = ""


class Restart(Request[None]):
    options: LoadOptions | None = None


class BackwardFrom(Request[None]):
    expression: str
    at: int | None = None


class Rewind(Request[None]):
    step: int | None  # None returns to the present.


class ReadRecoverable(Request[Recoverable]):
    pass


class DropUpdate(Request[None]):
    update: int
    rollback: int | None  # The kept step to carry on from.


class DropUpdateLater(Request[None]):
    """For a rank that is running, or waiting for one that is paused."""

    update: int
    rollback: int | None


class Interrupt(Request[None]):
    pass


class Conclude(Request[None]):
    """Save now. The program is about to be ended, and neither the supervisor nor its other ranks will wait for that."""


class Quit(Request[None]):
    pass


class AddBreakpoint(Request[Breakpoint]):
    breakpoint: Breakpoint


class ChangeBreakpoints(Request[None]):
    action: Literal["delete", "enable", "disable", "ignore"]
    numbers: list[int]  # Empty means all.
    count: int = 0


class Catch(Request[bool]):
    on: bool | None
    kind: str = "nonfinite"


class Evaluate(Request[Evaluation]):
    source: str
    at: int | None = None


class HasVariable(Request[bool]):
    """Whether the user has a variable of this name."""

    name: str
    at: int | None = None


class Resolve(Request[TensorInfo]):
    """The tensor that an expression names; with no expression, the call's main one."""

    expression: str
    at: int | None = None


class GradientOf(Request[Evaluation]):
    expression: str
    at: int | None = None


class Display(Request[list[Evaluation]]):
    add: str = ""
    remove: str | None = None  # A number or an expression; empty means all.


class Assign(Request[Evaluation]):
    statement: str
    at: int | None = None


class Dump(Request[str]):
    expression: str
    path: str
    at: int | None = None


class Save(Request[str]):
    path: str


class Stack(Request[CallStack]):
    at: int | None = None


class Select(Request[CallLink]):
    """Make another call the current one: so many levels up the stack, or the latest that matches."""

    up: int = 0
    pattern: str = ""
    at: int | None = None


class ListCalls(Request[CallRows]):
    """Rows from `start`, or around the call `find`."""

    start: int = 0
    count: int = 200
    find: int | None = None
    filter: str = ""


class Fold(Request[None]):
    call: int | None
    open: bool


class Describe(Request[CallDetail]):
    at: int | None = None
    variables: bool = False  # Whether to list the frame's variables. At a line, that is done anyway.
    opened: bool = False  # Whether to list what is in the large containers among them.


class ReadVariables(Request[Variables]):
    at: int | None = None
    opened: str = ""  # Only this one, with all its parts.


class ReadSource(Request[SourceText]):
    at: int | None = None
    definition: bool = False
    around: int = 40
    centre: int | None = None  # By default, the current line.


class ReadHistogram(Request[Histogram]):
    handle: int
    bins: int


class ReadWindow(Request[Window]):
    handle: int
    corner: list[int]
    row_axis: int | None
    column_axis: int | None
    rows: int
    columns: int


class Locate(Request[list[int]]):
    handle: int
    what: Literal["min", "max", "nan"]


class ReadPicture(Request[Picture]):
    """`width` and `height` are in character cells. `channel` zooms to one tile."""

    handle: int
    width: int
    height: int
    axes: Axes | None = None
    index: list[int] = []
    page: int = 0
    by_energy: bool = False
    channel: int | None = None
    rgb: bool = True
    only: list[int] = []  # Show just these channels, to match another picture.
    half_blocks: bool = True  # Whether a cell shows two pixels, one above the other, or only one.
    shared: bool = True  # Whether tiles share a scale and show extremes, or each has its own and shows means.
    ticks: bool = False  # Whether to leave room beside a lone tile for the names of its rows and columns.


class ReadTop(Request[Prediction]):
    handle: int | None  # By default, the root's logits.
    count: int
    at: int | None = None


class ReadSaliency(Request[Saliency]):
    expression: str
    layer: str
    at: int | None
    width: int
    height: int
    half_blocks: bool


class EvaluateEach(Request[list[EachRow]]):
    pattern: str
    source: str


class TryEdit(Request[WhatIf]):
    pattern: str
    statement: str


class ReadProfile(Request[Profile]):
    afresh: bool = False  # Or else the latest.
    at: int | None = None


class ReadGraph(Request[GraphRows]):
    """The graph behind one tensor, or the whole step's. With no `start`, the rows around the call."""

    handle: int | None = None
    at: int | None = None
    start: int | None = 0
    count: int = 200
    depth: int | None = None  # Modules this deep are folded.
    toggled: list[int] = []  # Calls whose folding is the other way round.


class ExportGraph(Request[str]):
    path: str
    handle: int | None = None


class ReadGradients(Request[GradientFlow]):
    start: int = 0
    count: int = 200
    sort: Literal["depth", "norm", "ratio", "name"] = "depth"
    activations: bool = False  # Whether the table lists activations or parameters.


class ReadCurves(Request[Curves]):
    pass


class ReadLayers(Request[LayerMap]):
    metric: LayerMetric
    pattern: str = ""
    start: int = 0
    count: int = 200
    depth: int | None = None  # Modules this deep are folded. By default none are.
    fit: int = 0  # With no `depth`: fold until there are at most this many rows.
    toggled: list[str] = []  # Modules whose folding is the other way round.
    relative: bool = False  # Whether a folded module shows its greatest multiple of the usual, or its greatest figure.


class ReadOrigin(Request[Origin]):
    handle: int


class ReadStacks(Request[Stacks]):
    pass


class ReadFindings(Request[Diagnosis]):
    pass


class Complete(Request[list[str]]):
    prefix: str
    modules: bool
    at: int | None = None


class ReadComparison(Request[Comparison]):
    pass


class ReadPair(Request[list[TensorInfo]]):
    """One pair's tensor in each run, and their difference."""

    index: int


REQUESTS: dict[str, type[Request[Any]]] = {request.__name__: request for request in Request.__subclasses__()}
