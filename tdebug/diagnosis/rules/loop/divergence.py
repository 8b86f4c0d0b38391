"""divergence: the weights run away, and the loss grows with them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from tdebug.diagnosis.loop_rule import Line, LoopRule
from tdebug.diagnosis.messages import figure
from tdebug.protocol.timeline import Reading
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.log import ModuleInfo

RULE = LoopRule(
    "divergence",
    updates=2,
    causes=(
        "nonfinite-update",
        "nonfinite-forward",
        "nonfinite-backward",
        "exploding-gradient",
        "dead-units",
        "loss-spike",
    ),
)
CALM_STEPS = 8
SUSPECT_RISE = 100
FAST_STEPS = 32


@dataclass
class Climb:
    """The losses from the first one that rose."""

    losses: Sequence[Reading]
    usual: float  # Just before them.
    reference: float  # The greater of that and the run's first loss, which an untrained model has.
    fast: bool = True

    @property
    def rise(self) -> float:
        return self.losses[-1][1] / self.reference

    @property
    def doublings(self) -> int:
        """How often the loss was twice as high as ever. One bad batch does that once."""
        count, record = 0, self.usual
        for _, loss in self.losses:
            if loss >= 2 * record:
                count, record = count + 1, loss
        return count


def climb_in(losses: Sequence[Reading]) -> Climb | None:
    """The climb that ends at the last of these finite losses, if that is far above what came before."""
    sizes, end = [abs(loss) for _, loss in losses], len(losses) - 1
    low = next((place for place in reversed(range(end)) if sizes[place] * SUSPECT_RISE <= losses[end][1]), None)
    if low is None:
        return None
    calm = low
    while calm and _is_raised(sizes, calm):
        calm -= 1
    usual = _median_before(sizes, calm + 1, CALM_STEPS)
    fast = losses[end][0] - losses[low][0] <= FAST_STEPS
    return Climb(losses[calm + 1 :], usual, max(usual, sizes[0], 1e-30), fast)


def _is_raised(sizes: list[float], place: int) -> bool:
    # A slow climb is calm beside its last few steps, so longer runs of steps are tried too.
    level = min(_median_before(sizes, place, count) for count in (CALM_STEPS, 8 * CALM_STEPS, len(sizes) - place))
    in_a_dip = median(sizes[max(0, place - 3) : place + 1]) > 3 * level  # A loss often swings as it climbs.
    return sizes[place] > 1.5 * level or in_a_dip


def _median_before(sizes: list[float], place: int, count: int) -> float:
    return median(sizes[max(0, place - max(count, CALM_STEPS)) : place])


def is_certain(climb: Climb, growth: float, overflowed: bool) -> bool:
    """`growth` is that of the weight that has grown most. Data alone can raise a loss, and so can a moving target."""
    if overflowed:
        return climb.rise >= SUSPECT_RISE and (growth >= 100 or (growth >= 2 and climb.doublings >= 2))
    rise, least_growth = (1e3, 2) if climb.fast else (1e6, 10)
    return climb.rise >= rise and growth >= least_growth and climb.doublings >= 3


@dataclass
class Mover:
    """The parameter that was the first to grow."""

    name: str
    module: ModuleInfo | None
    before: Reading  # Its norm.
    first: Reading
    latest: Reading
    line: Line  # Of its optimizer's step, or else of backward.
    optimizer: str = ""
    built: Line = Line()
    rate: float | None = None


def judge(climb: Climb, mover: Mover, certain: bool) -> Finding:
    (onset, _), (step, loss) = climb.losses[0], climb.losses[-1]
    severity: Severity = "warning" if certain else "note"
    opening = "Training diverged" if certain else "Training may have diverged"
    course = f"grew from {figure(climb.usual)} to {figure(loss)} by step {step:,}"
    message = f"{opening} at step {onset:,}, beginning in {mover.name}: the loss {course}."
    norms = dict.fromkeys((mover.before, mover.first, mover.latest))
    shown = climb.losses if len(climb.losses) <= 6 else climb.losses[:: math.ceil(len(climb.losses) / 6)]
    details = [f"The norm of {mover.name}: {_listed(list(norms))}.", f"The loss: {_listed(shown)}."]
    if mover.optimizer:
        details.append(f"Its optimizer is {mover.optimizer}, built at {mover.built}.")
    rate = "" if mover.rate is None else f" (now {figure(mover.rate)})"
    hint = (
        f"Lower the learning rate{rate}, warm it up, or clip the gradients. "
        "Check too that the loss is a mean and not a sum, and that the inputs are normalised."
    )
    return RULE.finding(severity, mover.line, mover.module, message, hint, details)


def _listed(readings: Sequence[Reading]) -> str:
    return ", ".join(f"{figure(value)} at step {step:,}" for step, value in readings)
