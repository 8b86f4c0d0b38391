"""How the size of the gradient changes on its way back, and whether a norm is to blame and not the depth."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from tdebug.diagnosis.analysis.dataflow import DataflowIndex, Weight
from tdebug.recording.log import Call

ONSET = 10  # A change is said to start where it has reached this factor.
GRADUAL_STEPS = 3


class Suspect(NamedTuple):
    """An op that changes the gradient's norm by `gain`, for a reason that is known."""

    op: Call
    gain: float
    reason: str
    hint: str


def weights_by_root(index: DataflowIndex) -> list[list[Weight]]:
    """Those whose gradient is finite and not 0."""
    by_root: dict[str, list[Weight]] = defaultdict(list)
    for weight in index.weights.values():
        if weight.norm:
            by_root[weight.root].append(weight)
    return list(by_root.values())


def is_gradual(norms: list[float]) -> bool:
    """Whether a series doubles its record several times. One step is a scale factor; many are a trend."""
    steps, record = 0, norms[0]
    for norm in norms:
        if norm >= 2 * record:
            steps, record = steps + 1, norm
    return steps >= GRADUAL_STEPS


def suspects_behind(
    index: DataflowIndex, root: str, change: float, examine: Callable[[DataflowIndex, Call], Suspect | None]
) -> list[Suspect]:
    """The suspects of the latest step, if together they explain half of this factor, on a log scale."""
    found = [each for op in index.ops if op.module and op.module.root == root and (each := examine(index, op))]
    found = [suspect for suspect in found if suspect.op.step == found[-1].op.step]
    return found if sum(math.log(suspect.gain) for suspect in found) / math.log(change) >= 0.5 else []
