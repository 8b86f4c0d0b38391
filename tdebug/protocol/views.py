"""What the program tells the front end about the run."""

from typing import Any, Literal

from msgspec import Struct

from tdebug.protocol.options import LoadOptions, Question
from tdebug.protocol.profile import ModuleCost
from tdebug.protocol.tensors import TensorInfo

Phase = Literal["forward", "backward", "done"]
When = Literal["before", "after", "line"]
Span = tuple[int, int, int, int]  # An expression's first and last lines, then its columns in those, in bytes.
Reason = Literal["step", "breakpoint", "fault", "interrupt", "end", "exit"]
Severity = Literal["error", "warning", "note"]

SEVERITIES = ("error", "warning", "note")
MODEL_KINDS = (
    "nonfinite-forward",
    "nonfinite-backward",
    "exception",
    "no-gradient",
    "unregistered-module",
    "unused-module",
    "dead-units",
    "vanishing-gradient",
    "exploding-gradient",
    "silent-broadcast",
    "batch-mixing",
    "future-leak",
    "padding-leak",
    "wrong-axis",
    "scrambled-reshape",
    "discarded-result",
    "shared-module",
    "uninitialised-parameter",
    "double-softmax",
    "degenerate-softmax",
    "dropout-in-eval",
    "export-branch",
    "export-argument",
)
LOOP_KINDS = (
    "stale-gradient",
    "erased-gradient",
    "not-optimized",
    "training-in-eval",
    "evaluating-in-train",
    "lr-collapsed",
    "update-lost",
    "clipped-while-scaled",
    "graph-kept",
    "repeated-randomness",
    "nonfinite-update",
    "divergence",
    "loss-spike",
)
STOPPING_KINDS = (*LOOP_KINDS, "replica-drift")  # Those that stop a run if they are caught.
LIVE_KINDS = (*STOPPING_KINDS, "hang")  # Those that are found while a script runs, and not in its recording.
FINDING_KINDS = (*MODEL_KINDS, *LIVE_KINDS)
CATCHABLE = ("nonfinite", "exception", "all", *STOPPING_KINDS)


class Finding(Struct, kw_only=True):
    """Something wrong: where it began, why, and a likely fix."""

    kind: str
    severity: Severity
    module: str | None
    file: str | None
    line: int | None
    message: str
    hint: str = ""
    root: str | None = None
    call: int | None = None
    op: str | None = None
    step: int = 0
    rank: int | None = None
    sample: int | None = None  # Its row in the batch.
    dataset_index: int | None = None
    source: str = ""
    classes: tuple[str, ...] = ()  # Those of its module, for `--ignore`.
    details: list[str] = []
    consequences: "list[Finding]" = []  # Quoted whole, or Python 3.10 would not resolve it.

    @property
    def is_received(self) -> bool:
        """Whether it is a NaN or Inf that another rank made."""
        return self.kind == "nonfinite-backward" and self.severity == "warning"

    def one_line(self) -> str:
        """For stderr, when there is no screen."""
        rank = "" if self.rank is None else f"rank {self.rank}, "
        where = f", {self.file}:{self.line}" if self.file else ""
        return f"tdebug: {self.severity}: {self.kind} ({rank}step {self.step}{where}): {self.message} Fix: {self.hint}"


class SkippedCheck(Struct):
    """A kind of finding that was not looked for, or not to the end."""

    kind: str
    reason: str


class Diagnosis(Struct):
    """What was found, and what was looked for. `checked` is empty for a file that does not say."""

    findings: list[Finding]
    checked: list[str] = []
    skipped: list[SkippedCheck] = []


class Evaluation(Struct, kw_only=True):
    """The result of an expression."""

    expression: str
    text: str = ""
    tensor: TensorInfo | None = None
    plain: bool = False  # Whether `value` holds the result as JSON data.
    value: Any = None
    error: str = ""
    notes: list[str] = []


class Past(Struct):
    """The user has rewound to an earlier step."""

    now: int  # The step that the program is in.
    differs: bool  # Whether it came out otherwise than in the run.


class Remedies(Struct):
    """The ways to carry on from a fault in a training run."""

    skip: bool
    rollback: int | None  # A kept step from before the fault.
    urgent: bool  # Whether going on without them lets a NaN or Inf into the weights.


class Stop(Struct, kw_only=True):
    reason: Reason
    phase: Phase
    when: When = "after"
    module: str | None = None
    root: str | None = None
    call: int | None = None
    visit: int | None = None  # At a line. It stands for this stop in a request's `at`.
    function: str = ""
    step: int = 0
    file: str | None = None
    line: int | None = None
    source: str = ""
    op: str | None = None
    rank: int | None = None
    history: bool = False
    past: Past | None = None
    remedies: Remedies | None = None
    breakpoint: int | None = None
    finding: Finding | None = None
    status: int | None = None  # The program's exit status, with reason "exit".
    message: str = ""
    ran_backward: bool = True  # With phase "done": whether there was a backward pass.
    outputs: list[TensorInfo] = []
    displays: list[Evaluation] = []


class Breakpoint(Struct, kw_only=True):
    number: int = 0
    pattern: str
    when: When = "after"
    phase: Phase = "forward"
    condition: str = ""
    temporary: bool = False
    enabled: bool = True
    ignore: int = 0
    hits: int = 0
    note: str = ""


class Point(Struct, array_like=True):
    """The extremes of a figure over a run of training steps."""

    step: int
    low: float
    high: float
    last: float


Kind = Literal["model", "run", "saved", "diff"]


class ModelSummary(Struct, frozen=True):
    """What the header says of the model. The device and dtype are those of its first parameter, if it has one."""

    name: str = ""
    mode: str = ""
    device: str = ""
    dtype: str = ""
    parameters: int = 0


class Status(Struct, kw_only=True):
    """Sent whenever it changes. `serial` goes up at each stop, `revision` whenever the panes may be out of date."""

    state: Literal["loading", "running", "paused", "refused", "exited"] = "loading"
    kind: Kind = "model"
    serial: int = 0
    revision: int = 0
    target: str = ""
    activity: str = "starting Python"
    model: ModelSummary = ModelSummary()
    rank: int | None = None
    output: str = ""  # Where its output goes, if that is not to the front end.
    children: list[str] = []  # The ids of the ranks that the script has started.
    saves: bool = False  # Whether it writes a file as it ends.
    step: int = 0
    stop: Stop | None = None
    notes: list[str] = []
    guesses: list[str] = []
    findings: list[Finding] = []  # Those about the training loop, so far.
    breakpoints: list[Breakpoint] = []
    reconnect: bool = False  # The program is about to start a new process, which will listen in the same folder.
    question: Question | None = None
    options: LoadOptions | None = None
    losses: list[Point] = []
    gradient_norms: list[Point] = []


class CallRow(Struct, kw_only=True):
    call: int | None  # None for a module that has not been reached.
    depth: int
    label: str
    type: str = ""
    kind: str = "module"
    token: str | None = None  # The last that a root was given.
    variable: str = ""  # The one that an op's result was assigned to.
    pattern: str = ""  # What a breakpoint on this row would be set on.
    shape: tuple[int, ...] | None = None
    std: float | None = None
    grad: float | None = None
    fold: Literal["", "open", "closed"] = ""
    nonfinite: bool = False
    severity: Severity | None = None
    edited: bool = False
    breakpoint: bool = False
    cost: ModuleCost | None = None  # After `profile`.


class CallRows(Struct):
    start: int
    total: int
    rows: list[CallRow]
    found: int | None = None  # The row of the call that was asked for.
    dropped: int = 0
    whole: ModuleCost | None = None  # After `profile`, the cost of the root.


class CallDetail(Struct, kw_only=True):
    call: int
    title: str
    settings: str = ""
    tensors: list[TensorInfo] = []
    others: list[str] = []  # Arguments and results that are not tensors.
    notes: list[str] = []
    of_frame: bool = False  # Whether `tensors` and `others` are a frame's variables.
    closed: list[str] = []  # Variables that hold tensors which are not listed.
    newest: str = ""  # The variable that changed last, of those that are tensors.


Sharing = Literal["", "view", "copy", "in place"]


class Variable(Struct, kw_only=True):
    """A tensor, a container or any other value. A part's name is the expression that reaches it."""

    name: str
    tensor: TensorInfo | None = None
    text: str = ""
    value: Any = None  # As JSON data, or else the same as `text`.
    tensor_count: int = 0  # Of a container.
    parts: "list[Variable]" = []  # Empty while it is closed.
    relation: Sharing = ""
    new_dtype: bool = False  # Whether it differs from that of what its line read first.
    gradient_norm: float | None = None


class Variables(Struct):
    function: str
    file: str
    line: int
    when: str
    variables: list[Variable]


class SourceLine(Struct, kw_only=True):
    number: int
    text: str
    values: list[Variable] = []  # What it assigned or returned; for a `def`, the arguments.
    visit: int | None = None
    passes: tuple[int, int] | None = None  # Which pass over it that is, from 1, and how many there are.
    neighbours: tuple[int | None, int | None] = (None, None)  # The visits of the passes before and after.
    first_call: int | None = None
    breakpoints: list[int] = []
    fault: Severity | None = None
    underline: tuple[int, int] | None = None  # In characters.


class SourceText(Struct, kw_only=True):
    file: str
    line: int
    total: int
    lines: list[SourceLine]
    function: str = ""
    end: int = 0  # For a definition, its last line.


class GraphRow(Struct, kw_only=True):
    lanes: str
    label: str
    module: str = ""
    shape: tuple[int, ...] | None = None
    leaves: list[str] = []  # Parameters that it reads, and inputs whose lane was over the cap.
    call: int | None = None
    owner: int | None = None  # The module call that folding this row would fold.
    folded: int = 0
    grad: float | None = None
    current: bool = False


class GraphRows(Struct):
    start: int
    total: int
    rows: list[GraphRow]
    found: int | None = None
    deepest: int = 1  # The greatest depth of a module in it.


class GradientRow(Struct, kw_only=True):
    name: str
    call: int | None
    state: Literal["ok", "zero", "none", "frozen", "nonfinite", "unknown"]
    norm: float | None = None
    ratio: float | None = None  # The gradient's norm over the weight's.


class GradientFlow(Struct):
    """`activations` and `parameters` are norms in order of depth, thinned for plotting; `rows` is part of the table."""

    scalar: str
    activations: list[float]
    parameters: list[float]
    start: int
    total: int
    rows: list[GradientRow]
    guessed: bool = False  # Backward began from a random gradient, as no loss was given.


class CallLink(Struct, kw_only=True):
    """A call, as one line of a stack or of a tensor's history."""

    call: int | None
    label: str
    module: str | None = None
    file: str | None = None
    line: int | None = None
    source: str = ""
    current: bool = False
    visit: int | None = None  # Set if it is a Python frame, and not a call.


class CallStack(Struct):
    calls: list[CallLink]
    frames: list[CallLink]  # At a line, all of them; at a call, those around its root.
    at_line: bool


class Origin(Struct):
    producer: CallLink
    operands: list[tuple[TensorInfo, CallLink]]
    consumers: list[CallLink]
