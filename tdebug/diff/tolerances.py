"""How much error a call may make, and the verdict on what it made."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tdebug.diff.deviation import Deviation
from tdebug.diff.evidence import Evidence
from tdebug.diff.precision import FLOAT16_SMALLEST
from tdebug.protocol.comparison import Verdict

GAIN = 16  # How much a call may amplify the error that comes into it.
SAME_CODE_GAIN = 32


class UserTolerance(NamedTuple):
    """--rtol and --atol."""

    rtol: float
    atol: float

    @classmethod
    def of(cls, rtol: float | None, atol: float | None) -> "UserTolerance | None":
        return None if rtol is None and atol is None else cls(rtol or 0.0, atol or 0.0)

    def allows(self, deviation: Deviation) -> bool:
        return not deviation.mismatch and (deviation.relative <= self.rtol or deviation.max_abs <= self.atol)


class Limit(NamedTuple):
    relative: float  # The greatest error that rounding and the inputs can explain.
    cause: str = ""  # What may have caused a greater one.


@dataclass
class InheritedError:
    """The largest error among the tensors that a call has received so far, from its caller and from its children."""

    relative: float = 0.0
    centred_relative: float = 0.0
    rms: float = 0.0  # The size of a typical element of the largest tensor.
    exact: bool = True

    def add(self, deviation: Deviation, allowance: float) -> None:
        # Rounding barely changes the statistics, so any change in them may hide an error of that size.
        hidden = allowance if not deviation.exact and deviation.error_norm else 0.0
        self.relative = max(self.relative, deviation.relative)
        self.centred_relative = max(self.centred_relative, deviation.centred_relative, hidden)
        self.rms, self.exact = max(self.rms, deviation.rms), self.exact and deviation.exact


def forward_limit(deviation: Deviation, inherited: InheritedError, evidence: Evidence) -> Limit:
    error, came_in = deviation.relative, inherited.centred_relative
    if not came_in and evidence.same_formats and evidence.changed_constant:
        return Limit(0.0, evidence.changed_constant)  # Without that change, the bits would be the same.
    tight = 2 * came_in + 2 * evidence.precision.epsilon
    if error > tight and evidence.certain_cause:
        return Limit(tight, evidence.certain_cause)
    if cause := _underflow(deviation, inherited):
        return Limit(tight, cause)
    if not evidence.same_code or (evidence.same_rounding and not came_in):
        limit = GAIN * came_in + evidence.precision.allowance
    else:
        limit = SAME_CODE_GAIN * came_in + evidence.precision.allowance * (1 if evidence.same_rounding else 4)
        if _only_rounding_can_differ(deviation, came_in, evidence):
            return Limit(max(limit, error))
    if deviation.a and limit < error < math.inf:
        limit *= evidence.cancellation(deviation.a, deviation.rms)
    return Limit(limit, evidence.hint() if error > limit else "")


def _only_rounding_can_differ(deviation: Deviation, came_in: float, evidence: Evidence) -> bool:
    """For the same code on both sides. Rounding may send a token to another expert, and so even change a shape."""
    if evidence.changed_mode or evidence.same_rounding:
        return False
    if evidence.is_builtin_layer and not deviation.mismatch:
        return True
    return bool(came_in) and evidence.has_threshold and not deviation.nonfinite


def backward_limit(deviation: Deviation, inherited: InheritedError, forward_error: float, evidence: Evidence) -> Limit:
    """`forward_error` is the error in the tensors that the call saved for backward."""
    came_in, epsilon = inherited.centred_relative + forward_error, evidence.precision.epsilon
    if cause := _underflow(deviation, inherited):
        return Limit(2 * came_in + 2 * epsilon, cause)
    limit = GAIN * came_in + evidence.precision.allowance
    if deviation.mismatch:
        return Limit(limit, evidence.gradient_hint())
    if evidence.same_gradient_code and (came_in or not evidence.same_rounding):
        return Limit(max(limit, deviation.relative))
    if evidence.has_gradient_threshold:  # An error of e switches about that share of a ReLU's elements on or off.
        limit += 8 * math.sqrt(forward_error)
    if deviation.rms:  # A gradient that cancels to zero, as a sum's does through a softmax, is all rounding.
        limit += 4 * epsilon * inherited.rms / deviation.rms
    return Limit(limit, evidence.gradient_hint())


def _underflow(deviation: Deviation, inherited: InheritedError) -> str:
    a, b = deviation.a, deviation.b
    if a is None or b is None or deviation.mismatch or deviation.relative < 0.25 or inherited.relative >= 0.125:
        return ""
    in_float16 = [side for side, value in (("A", a), ("B", b)) if value.layout.dtype == "float16"]
    if len(in_float16) == 1 and deviation.max_abs <= 4 * FLOAT16_SMALLEST and deviation.rms > inherited.rms * 2.0**-18:
        return f"It underflows float16 in {in_float16[0]}."
    return ""


def verdict_on(deviation: Deviation, inherited: InheritedError, limit: Limit, allowance: float) -> tuple[Verdict, str]:
    """The verdict, and a note on it."""
    error = deviation.relative
    if error > limit.relative:
        notes = [deviation.mismatch, limit.cause]
        if not deviation.exact:
            notes.append("Its elements were not kept, so the figures are lower bounds from its statistics.")
        if not inherited.exact:
            notes.append("Only the statistics of its inputs were kept, so the error may have been made earlier.")
        return "diverges", " ".join(filter(None, notes))
    if not deviation.exact and not deviation.mismatch:
        statistics = "differ" if error else "agree" if deviation.norm else "say nothing"
        return "unknown", f"Its elements were not kept; its statistics {statistics}."
    return "same" if not error else "rounding" if error <= allowance else "inherited", deviation.mismatch
