"""What `diff` tells the front end about two models, checkpoints or runs."""

from typing import Literal

from msgspec import Struct

from tdebug.protocol.timeline import Reading
from tdebug.protocol.views import Phase

Verdict = Literal["same", "rounding", "inherited", "diverges", "unpaired", "unknown"]
# How a weight of B differs from A's.
Relation = Literal["transpose", "permutation", "reshape", "other_weight", "rounded", "shape", "missing", "values"]
Cause = Literal["data", "random", "weights", "computation"]


class Pair(Struct, kw_only=True):
    """One call in two runs, or one key in two checkpoints. `module` or `other` is None where it has no partner."""

    module: str | None
    other: str | None
    phase: Phase = "forward"
    type: str = ""
    tensor: str = ""
    max_abs: float | None = None
    relative: float | None = None
    inherited: float | None = None  # The relative error that came in with the call's inputs.
    tolerance: float | None = None
    verdict: Verdict = "same"
    relation: Relation | None = None  # Set if it diverges and a weight of its own differs.
    note: str = ""
    file: str | None = None
    line: int | None = None
    step: int | None = None  # These two are of two whole runs. The step is A's.
    cause: Cause | None = None


class WeightDifference(Struct, kw_only=True):
    name: str  # In A.
    other: str  # In B.
    relation: Relation
    note: str
    relative: float | None = None
    harmless: bool = False  # B's code makes up for it.


class WeightReport(Struct, kw_only=True):
    """Which weights one run took from the other, and how the rest compare. A weight is a parameter or a buffer."""

    receiver: Literal["A", "B"] | None = None  # The side that could be given weights.
    shared: list[str] = []  # Those that it was given, by its own names.
    replaced: list[str] = []  # The shared ones that were different before.
    loaded: list[str] = []  # The parameters that it kept because it had loaded, copied or trained them.
    equal: int = 0  # How many of those that were not shared are equal, but for rounding.
    differences: list[WeightDifference] = []  # In the order of first use.
    not_compared: list[str] = []  # B's that have no partner, or whose elements were not kept.


class RunComparison(Struct, kw_only=True):
    """Two training runs, by the fingerprints of their steps. Every step is counted as A counts it."""

    verdict: Literal["same", "diverges", "unknown"]
    causes: list[Cause]  # Several if they came about together; none if it is not known.
    first: int  # Of the steps that both have.
    last: int
    offset: int  # A's step less B's.
    unknown_steps: int  # How many could not be compared in full, before any divergence.
    first_unknown: int | None
    losses: dict[str, list[Reading]]  # By side.
    agreement: dict[str, list[Reading]]  # By part, thinned: 0 where it is the same, 1 unknown, 2 different.


class Comparison(Struct):
    first_divergence: Pair | None
    calls: list[Pair]
    notes: list[str]
    weights: WeightReport | None = None
    checkpoints: bool = False  # Whether `calls` holds the keys of two checkpoints.
    runs: RunComparison | None = None  # If set, there are no `calls`.
