"""loss-spike: the loss or the gradient norm jumps far beyond its own noise."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import median
from typing import Literal

from tdebug.diagnosis.loop_rule import Line, LoopRule
from tdebug.diagnosis.messages import figure
from tdebug.protocol.views import Finding

WINDOW = 16  # The steps whose median is the usual figure.
HISTORY = 24  # Nothing is a spike before this many.
RULE = LoopRule("loss-spike", updates=HISTORY)
Metric = Literal["loss", "gradient norm"]
LEAST_RATIO: dict[Metric, float] = {"loss": 1.3, "gradient norm": 10.0}
SELF_MADE_RATIO = 30  # For a model that makes its own data, which changes as it learns.


@dataclass
class Spike:
    metric: Metric
    step: int
    value: float
    usual: float

    def explains(self, rise: float) -> bool:
        """Whether a rise of this size is a real part of the spike."""
        return not rise < (self.value - self.usual) / 4


class Series:
    """The latest figures of one loss. A spike is measured against the greatest rises that it has had."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self._recent: deque[float] = deque(maxlen=WINDOW)
        self._sizes: deque[int] = deque(maxlen=WINDOW)
        self._rises: deque[float] = deque(maxlen=4 * WINDOW)  # From the usual figure.
        self._ratios: deque[float] = deque(maxlen=16 * WINDOW)  # To it. Infinite unless all the figures are positive.
        self._first = 0.0  # The usual figure of the first steps.
        self._count = self._raised = 0

    def add(self, step: int, value: float, size: int, self_made: bool) -> Spike | None:
        """`size` is that of the batch."""
        if not math.isfinite(value):
            return None
        recent, self._count = self._recent, self._count + 1
        ordered = sorted(recent) or [value]
        usual = ordered[len(ordered) // 2]
        ratio = value / usual if ordered[0] > 0 and value > 0 else math.inf
        if self._count == HISTORY:
            self._first = median(map(abs, recent))
        stands_out = self._count > HISTORY and value > ordered[-1] and not self._raised
        spike = stands_out and self._is_spike(value - usual, ratio, ordered, size, self_made)
        # What follows a spike is a part of it, and is no measure of the noise.
        raised = self._raised and value - usual > max(self._rises)
        self._raised = WINDOW if spike else self._raised - 1 if raised else 0
        if not (spike or raised):
            self._rises.append(value - usual)
            self._ratios.append(ratio)
        recent.append(value)
        self._sizes.append(size)
        return Spike(self.metric, step, value, usual) if spike else None

    def _is_spike(self, rise: float, ratio: float, ordered: list[float], size: int, self_made: bool) -> bool:
        # A sum grows with its batch, and a mean is noisier in a small one.
        odd = max(1.0, size / (max(self._sizes) or 1), min(self._sizes) / (size or 1))
        noise = odd * max(*self._rises, ordered[-4] - ordered[3])
        if rise < 4 * noise or rise < self._first / 20:
            return False
        greatest = max(self._ratios)
        if math.isinf(max(greatest, ratio)):  # It crosses zero, so a ratio means nothing.
            return rise > (SELF_MADE_RATIO if self_made else 10) * max(noise, abs(ordered[len(ordered) // 2]))
        least = max(LEAST_RATIO[self.metric], SELF_MADE_RATIO if self_made else 0)
        return ratio > odd * max(least, min(greatest**2.5, 30 * greatest))


@dataclass
class Crossing:
    """The figure of each batch on each step's weights. The spike itself is this batch on these weights."""

    earlier: int
    this_batch_then: float
    that_batch_now: float
    that_batch_then: float


@dataclass
class Outlier:
    """A tensor of the batch, with its greatest magnitude now and at the crossing's earlier step."""

    shape: list[int]
    now: float
    then: float


@dataclass
class Mover:
    name: str
    metric: str
    multiple: float
    step: int
    since: int  # The latest step before it at which the layers were sampled.


@dataclass
class Evidence:
    spike: Spike
    line: Line
    sample: int | None = None
    without_sample: float | None = None  # The figure with another sample in its place, if that was tried.
    sample_share: float | None = None  # Or else its share of the gradient at the model's output.
    crossing: Crossing | None = None
    untried: str = ""  # Why there is no crossing.
    outlier: Outlier | None = None
    mover: Mover | None = None


_HINTS = {
    "batch": "Look at that data and its target. Clipping the gradients limits the harm of one batch.",
    "weights": "Look at the updates just before it. Lower the learning rate, or clip the gradients.",
    "": "If it recurs, clip the gradients or lower the learning rate.",
}


def judge(evidence: Evidence) -> Finding:
    spike, mover = evidence.spike, evidence.mover
    cause, verdict = _verdict(evidence)
    message = (
        f"The {spike.metric} jumped to {figure(spike.value)} at step {spike.step:,}, from about {figure(spike.usual)}."
    )
    details = [
        *_about_sample(evidence),
        *_about_outlier(evidence),
        _about_crossing(evidence),
        _about_mover(spike, mover),
    ]
    finding = RULE.finding("note", evidence.line, None, f"{message} {verdict}".strip(), _HINTS[cause], details)
    finding.sample = evidence.sample
    return finding


def _verdict(evidence: Evidence) -> tuple[str, str]:
    spike, crossing, sample = evidence.spike, evidence.crossing, evidence.sample
    if crossing is None:
        return ("", "") if sample is None else ("batch", f"Sample {sample} stands out.")
    batch = spike.explains(crossing.this_batch_then - crossing.that_batch_then)
    weights = spike.explains(crossing.that_batch_now - spike.usual)
    which = "" if sample is None else f", in sample {sample}"
    if batch:
        return "batch", f"It was {'both the weights and ' if weights else ''}the batch{which}."
    if weights:
        return "weights", "It was the weights, not the batch."
    return "" if sample is None else "batch", f"It took this batch on these weights{which}: neither does it alone."


def _about_sample(evidence: Evidence) -> list[str]:
    if evidence.without_sample is not None:
        without = figure(evidence.without_sample)
        return [f"With another sample in place of sample {evidence.sample}, the {evidence.spike.metric} is {without}."]
    if evidence.sample_share is not None:
        return [f"Sample {evidence.sample} has {evidence.sample_share:.0%} of the squared gradient at the output."]
    return []


def _about_outlier(evidence: Evidence) -> list[str]:
    if (outlier := evidence.outlier) is None or evidence.crossing is None:
        return []
    now, then, earlier = figure(outlier.now), figure(outlier.then), evidence.crossing.earlier
    return [f"The batch's {outlier.shape} tensor reaches a magnitude of {now}, against {then} at step {earlier:,}."]


def _about_crossing(evidence: Evidence) -> str:
    if (crossing := evidence.crossing) is None:
        return f"Whether it was the batch or the weights is not known: {evidence.untried}."
    return (
        f"This batch on the weights of step {crossing.earlier:,} gives {figure(crossing.this_batch_then)}. "
        f"That step's batch gave {figure(crossing.that_batch_then)}, "
        f"and gives {figure(crossing.that_batch_now)} on the present weights."
    )


def _about_mover(spike: Spike, mover: Mover | None) -> str:
    if mover is None:
        return "No layer's output, weight or update stood out, in this step or in the sampled steps before it."
    when = "in this step" if mover.step == spike.step else f"at step {mover.step:,}"
    gap = f" (the sample before that was step {mover.since:,})" if mover.since < mover.step - 1 else ""
    multiple = figure(float(f"{mover.multiple:.2g}"))
    name = f"Layer {mover.name}" if mover.name[:1].isdigit() else mover.name
    return f"{name} moved first: its {mover.metric} was {multiple}× its usual {when}{gap}."
