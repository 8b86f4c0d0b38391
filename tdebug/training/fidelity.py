"""Compares a step that has been played again with what the run really gave."""

import math
from typing import NamedTuple

from tdebug.engine.replay.past import PastStep
from tdebug.training.keeping import KeptStep

ROUNDING = 1e-3
NORM_ROUNDING = 1e-4  # The two norms add their terms in different orders.


class Fidelity(NamedTuple):
    differs: bool
    said: str


def compare(kept: KeptStep, past: PastStep) -> Fidelity:
    """Call it under `Quiet`."""
    assert kept.tape is not None
    tape, pairs = kept.tape, list[tuple[str, float, float, float]]()
    computed = {key for call in tape.calls for key in call.outputs}
    for key, then in sorted(kept.ranges.items(), key=lambda item: item[0] != tape.unscaled_loss):
        now = past.values[key].range() if key in computed else []
        names = ["the loss"] if key == tape.unscaled_loss else ["an output's minimum", "an output's maximum"]
        pairs += [(name, new, old, 0.0) for name, new, old in zip(names, now, then)]
    if kept.gradient_norm is not None and past.gradient_norm is not None:
        pairs.append(("the gradient norm", past.gradient_norm, kept.gradient_norm, NORM_ROUNDING))
    errors = [(_error(new, old), name, new, old) for name, new, old, slack in pairs if _error(new, old) > slack]
    serious = [each for each in errors if each[0] > ROUNDING]
    if errors:
        _, name, new, old = (serious or errors)[0]
        how = "differs from the run" if serious else "differs from the run, by as little as rounding would"
        said = f"Step {kept.step:,}, called again, {how}: {name} is {new:.8g}, and was {old:.8g}."
    elif pairs:
        names = [name for name, *_ in pairs if name.startswith("the")] or ["its outputs' extremes"]
        said = f"Step {kept.step:,}, called again, matches the run in {' and '.join(names)}."
    else:
        said = f"Step {kept.step:,} was called again, but the run left no figure to compare it with."
    if past.problem:
        said += f" Its backward pass could not be repeated: {past.problem}."
    elif tape.cut:
        said += " Some code outside its modules could not be repeated, so the run's own tensors stand in for that."
    return Fidelity(bool(serious), said)


def _error(new: float, old: float) -> float:
    if new == old or (math.isnan(new) and math.isnan(old)):
        return 0.0
    return abs(new - old) / max(abs(new), abs(old)) if math.isfinite(new - old) else math.inf
