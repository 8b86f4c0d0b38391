"""Whether a difference was made in a call, or came into it."""

import math
from dataclasses import dataclass
from typing import Literal

from tdebug.diff.evidence import Evidence
from tdebug.diff.gaps import Gap

Verdict = Literal["same", "rounding", "inherited", "diverges", "unknown"]

GAIN = 16  # How much a call may amplify the error that comes into it.
SAME_CODE_GAIN = 32
FLOAT16_TINY = 2.0**-14


@dataclass
class Inflow:
    """The error that a call has been handed so far, by its caller and by its children."""

    relative: float = 0.0
    felt: float = 0.0
    typical: float = 0.0  # The size of an element of the largest tensor.
    exact: bool = True

    def add(self, gap: Gap, rounding: float) -> None:
        # Rounding barely moves the statistics, so any change in them may stand for that much.
        hidden = rounding if not gap.exact and gap.distance else 0.0
        self.relative, self.felt = max(self.relative, gap.relative), max(self.felt, gap.felt, hidden)
        self.typical, self.exact = max(self.typical, gap.typical), self.exact and gap.exact


@dataclass
class Ruling:
    verdict: Verdict
    tolerance: float
    note: str = ""


def forward_limit(gap: Gap, inflow: Inflow, evidence: Evidence) -> tuple[float, str]:
    """The greatest relative error that rounding and the inputs can account for, and any sure cause of more."""
    error, came = gap.relative, inflow.felt
    if not came and evidence.same_arithmetic and evidence.changed_constant:
        return 0.0, evidence.changed_constant  # The same ops on the same bits give the same bits.
    tight = 2 * came + 2 * evidence.epsilon
    if error > tight and evidence.cause:
        return tight, evidence.cause
    if cause := _underflow(gap, inflow):
        return tight, cause
    noisy = bool(came) or not evidence.same_arithmetic
    if not (noisy and evidence.same_code):
        limit = GAIN * came + evidence.rounding
    else:
        limit = SAME_CODE_GAIN * came + evidence.rounding * (1 if evidence.same_arithmetic else 4)
        # Rounding may send a token to another expert, and so even change a shape.
        unbounded = (evidence.single_kernel and not gap.mismatch) or (came and evidence.jumps and not gap.nonfinite)
        if unbounded and not (evidence.changed_mode or evidence.same_arithmetic):
            return max(limit, error), ""
    if gap.a and limit < error < math.inf:
        limit *= evidence.cancellation(gap.a, gap.typical)
    return limit, evidence.hint() if error > limit else ""


def backward_limit(gap: Gap, inflow: Inflow, forward: float, evidence: Evidence) -> tuple[float, str]:
    """`forward` is the error in the tensors that the call saved for backward."""
    came = inflow.felt + forward
    if cause := _underflow(gap, inflow):
        return 2 * came + 2 * evidence.epsilon, cause
    limit = GAIN * came + evidence.rounding
    if gap.mismatch:
        return limit, evidence.gradient_hint()
    if evidence.same_gradient_code and (came or not evidence.same_arithmetic):
        return max(limit, gap.relative), ""
    if evidence.kinks:  # An error of e flips about that share of a ReLU's elements, and each one wholly.
        limit += 8 * math.sqrt(forward)
    if gap.typical:  # A gradient that cancels to nothing, as a sum's does through a softmax, is all rounding.
        limit += 4 * evidence.epsilon * inflow.typical / gap.typical
    return limit, evidence.gradient_hint()


def _underflow(gap: Gap, inflow: Inflow) -> str:
    if gap.a is None or gap.b is None or gap.mismatch or gap.relative < 0.25 or inflow.relative >= 0.125:
        return ""
    halves = [side for side, value in (("A", gap.a), ("B", gap.b)) if value.layout.dtype == "float16"]
    if len(halves) == 1 and gap.max_abs <= FLOAT16_TINY * 2.0**-8 and gap.typical > inflow.typical * 2.0**-18:
        return f"It underflows float16 in {halves[0]}."
    return ""


def rule(gap: Gap, inflow: Inflow, limit: float, why: str, rounding: float) -> Ruling:
    error = gap.relative
    if error > limit:
        notes = [gap.mismatch[:1].upper() + gap.mismatch[1:] + "." if gap.mismatch else "", why]
        if not gap.exact:
            notes.append("Its elements were not kept, so the figures are lower bounds from its statistics.")
        if not inflow.exact:
            notes.append("What came in is known only by its statistics, so the error may have been made earlier.")
        return Ruling("diverges", limit, " ".join(filter(None, notes)))
    if not gap.exact and not gap.mismatch:
        agree = "differ" if error else "agree" if gap.size else "say nothing"
        return Ruling("unknown", limit, f"Its elements were not kept; its statistics {agree}.")
    return Ruling("same" if not error else "rounding" if error <= rounding else "inherited", limit, gap.mismatch)
