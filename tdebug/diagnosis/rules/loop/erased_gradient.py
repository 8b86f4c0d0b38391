"""erased-gradient: the result of a backward pass is cleared before anything has used it."""

from dataclasses import dataclass
from enum import Enum, auto

from tdebug.diagnosis.loop_rule import Line, LoopRule
from tdebug.diagnosis.messages import count
from tdebug.protocol.views import Finding, Severity

RULE = LoopRule("erased-gradient", updates=4)
UPDATES = 3  # In a row.
PASSES_WITHOUT_UPDATE = 32  # More than a script would make to warm a device up.


class Loss(Enum):
    """How much of an update's gradient is lost."""

    SOME = auto()
    ALL = auto()
    NO_UPDATE = auto()


@dataclass
class ErasedGradients:
    loss: Loss
    optimizer: str
    backward: Line
    cleared: Line | None
    erased: int  # Passes, since the optimizer's previous step.
    passes: int
    may_serve_otherwise: bool = False  # The pass may be there for an input's gradient, or for hooks as in Grad-CAM.


def judge(erased: ErasedGradients) -> Finding:
    where = f"at {erased.cleared}" if erased.cleared else "again"
    start = f"The gradients from the backward() at {erased.backward} are cleared {where}"
    details = [f"It happened in {UPDATES} updates in a row."]
    if erased.loss is Loss.ALL:
        message = f"{start}, before {erased.optimizer} steps. It has no gradient to apply, so nothing is learned."
        hint = "The order is zero_grad(), backward(), step()."
    elif erased.loss is Loss.SOME:
        message = f"{start}, before {erased.optimizer} has used them. Its update gets only the passes after that."
        hint = "To accumulate gradients, call zero_grad() once for each step(), not once for each backward()."
        details.append(f"The latest lost {erased.erased:,} of its {erased.passes:,} backward passes.")
        if erased.may_serve_otherwise:
            message += " That is normal if this pass is only for an input's gradient or a hook."
    else:
        message = f"{start}, and {erased.optimizer} never steps in between, so nothing is learned."
        hint = "Call optimizer.step() after backward()."
        details = [f"{count(erased.erased, 'gradient')} in a row went unused."]
    severity: Severity = "note" if erased.may_serve_otherwise and erased.loss is Loss.SOME else "warning"
    return RULE.finding(severity, erased.cleared or erased.backward, None, message, hint, details)
