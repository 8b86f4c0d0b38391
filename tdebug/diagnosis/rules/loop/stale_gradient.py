"""stale-gradient: a gradient that has served its purpose is never cleared, and is applied again."""

from dataclasses import dataclass

from tdebug.diagnosis.loop_rule import Line, LoopRule, Parameters
from tdebug.diagnosis.messages import figure
from tdebug.protocol.views import Finding

RULE = LoopRule("stale-gradient", updates=4, causes=("divergence",))
UPDATES = 3  # That apply one.


@dataclass
class StaleGradients:
    backward: Line  # The pass that added to them.
    parameters: Parameters
    norm: float  # Of what they held as that pass began.
    optimizer: str = ""  # Empty if the script updates its weights by hand.
    step: Line = Line()
    leaked_from: Line | None = None  # The pass of another optimizer that left them.


def judge(stale: StaleGradients) -> Finding:
    names = stale.parameters
    details = [
        f"They had a norm of {figure(stale.norm)} as backward began, and {UPDATES} updates have applied such gradients."
    ]
    if stale.leaked_from:
        message = (
            f"The backward pass at {stale.leaked_from} is for another optimizer, but it also leaves gradients on "
            f"{names}. They are not cleared, so {stale.optimizer} applies them together with its own."
        )
        hint = "Call this optimizer's zero_grad() just before this backward(), not after its step()."
    else:
        message = (
            f"The gradients of {names} are not cleared after {stale.optimizer or 'the script'} applies them, "
            "so later updates apply them again, added to their own."
        )
        clear = "Call optimizer.zero_grad()" if stale.optimizer else "Set each .grad to None"
        hint = f"{clear} once for each update, before its first backward()."
    if stale.optimizer:
        details.append(f"{stale.optimizer} steps at {stale.step}.")
    return RULE.finding("warning", stale.backward, names.module, message, hint, details)
