"""clipped-while-scaled: gradients are clipped before GradScaler has divided its scale out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tdebug.diagnosis.loop_rule import Line, LoopRule
from tdebug.diagnosis.messages import figure
from tdebug.protocol.views import Finding

RULE = LoopRule("clipped-while-scaled", updates=4, causes=("update-lost",))
UPDATES = 3  # In a row.
SHRINKAGE = 8


@dataclass
class ScaledUpdate:
    """The figures are of the gradients with the scale divided out."""

    scale: float
    computed: float  # Their norm after backward.
    applied: float  # And as the optimizer got them.
    largest: float  # The largest magnitude that it got.
    changed_at: Line | None  # What wrote to them while they were still scaled.

    @property
    def shrank(self) -> bool:
        return math.isfinite(self.computed) and 0 < self.applied * SHRINKAGE < self.computed


def judge(updates: Sequence[ScaledUpdate]) -> Finding | None:
    """Clipping leaves the same norm, or largest value, each time. Dividing by a count of samples does not."""
    last = updates[-1]
    if len(updates) < UPDATES or not last.changed_at or _is_constant([each.computed * each.scale for each in updates]):
        return None
    for what, figures in (
        ("norm", [u.applied * u.scale for u in updates]),
        ("largest value", [u.largest * u.scale for u in updates]),
    ):
        if _is_constant(figures) and not _was_scaled(figures[-1], last.scale):
            message = (
                f"The gradients are clipped to a {what} of {figures[-1]:.3g} while they are still multiplied by "
                f"GradScaler's {figure(last.scale)}, so the real limit is {figures[-1] / last.scale:.2g}."
            )
            details = [f"Their norm was {figure(last.computed)}, and the optimizer got {figure(last.applied)}."]
            hint = "Call scaler.unscale_(optimizer) before clipping."
            return RULE.finding("warning", last.changed_at, None, message, hint, details)
    return None


def _was_scaled(limit: float, scale: float) -> bool:
    """Whether the script multiplied its limit by the scale. The one that it wrote is a round number."""
    is_round = math.isclose(limit, float(f"{limit:.2g}"), rel_tol=1e-4)
    return limit / scale >= (0.1 if is_round else 1e-4)


def _is_constant(figures: list[float]) -> bool:
    return math.isclose(min(figures), max(figures), rel_tol=1e-4)
