"""What the program tells the front end about the timeline of a training run."""

from typing import Literal, get_args

from msgspec import Struct

Reading = tuple[int, float]  # A step, and its figure.
RunMetric = Literal["loss", "lr", "gradnorm", "scale", "memory", "time"]
LayerMetric = Literal["update", "grad", "weight", "out"]
RUN_METRICS: tuple[RunMetric, ...] = get_args(RunMetric)
LAYER_METRICS: tuple[LayerMetric, ...] = get_args(LayerMetric)
TIME_PARTS = ("data", "forward", "backward", "optimizer", "evaluation")


class Mark(Struct):
    """The user changed the run at this step."""

    step: int
    kind: Literal["skipstep", "rollback"]
    target: int | None = None  # The step that it was rolled back to.


class Recoverable(Struct, kw_only=True):
    """What one rank can do about `skipstep` and `rollback`. An obstacle is empty if there is none."""

    update: int  # How many updates came before the latest.
    applied: bool  # Whether the latest is over.
    ranks: int
    skip_obstacle: str
    obstacles: dict[int, str]  # By kept step.
    problem: str  # Why no step is kept, if none is.


class Curves(Struct):
    """The figures of the whole run. A metric's main series has the metric's own name."""

    series: dict[RunMetric, dict[str, list[Reading]]]
    thinned_until: int = -1  # Steps up to this one may be missing.
    notes: list[str] = []
    asynchronous: bool = False  # A device works behind the host, so the parts of a step's time are rough.
    kept: list[int] = []  # The steps that `rewind` can go to.
    marks: list[Mark] = []


class LayerRow(Struct, kw_only=True):
    """One layer, or a folded module. At each step, a folded one has the figure of the member that stands out most."""

    path: str
    fold: Literal["", "open", "closed"] = ""
    figures: list[float | None] = []  # One for each of the map's steps.
    members: list[int] = []  # Whose each figure is, as a place in the map's `layers`.


class LayerInfo(Struct, array_like=True):
    name: str
    usual: float | None  # Its median.
    estimated: bool  # Whether its figures come from only some of its elements.


class LayerMap(Struct, kw_only=True):
    """One metric by layer and step. `rows` is the part from `start`."""

    metric: LayerMetric
    steps: list[int] = []
    layers: dict[int, LayerInfo] = {}
    rows: list[LayerRow] = []
    start: int = 0
    total: int = 0
    depth: int = 0
    deepest: int = 0
    low: float = 0.0  # Of every row's figures above zero, all but a few lie between these.
    high: float = 0.0
    sampled: bool = False  # Whether some steps of the run are not among `steps`.
    notes: list[str] = []
