"""not-optimized: parameters get gradients, but nothing ever changes them."""

from dataclasses import dataclass

from tdebug.diagnosis.loop_rule import Line, LoopRule, Parameters
from tdebug.diagnosis.messages import count
from tdebug.protocol.views import Finding, Severity

RULE = LoopRule("not-optimized", updates=3)
UPDATES = 6  # Over which they must stay the same.
IDLE_PASSES = 200  # After which an optimizer that has never stepped is worth a note.


@dataclass
class LeftOut:
    parameters: Parameters
    optimizer: str
    built: Line
    idle: bool = False  # The optimizer holds them, but has never stepped.
    passes: int = 0  # For which they have stayed the same.
    replaced: int = 0  # How many of the optimizer's own parameters belong to no model that runs.
    thawed: bool = False  # They were frozen earlier in the run.
    trained: bool = False  # They were loaded, copied or trained earlier, so may be meant to stay as they are.


def judge(left: LeftOut) -> Finding:
    start = f"Gradients reach {left.parameters}, which no optimizer holds, so those weights never change."
    size = count(left.parameters.elements, "element")
    details = [f"They have {size}, and stayed the same for {count(left.passes, 'step')}."]
    if left.replaced:
        message = (
            f"{start} {left.optimizer} holds {count(left.replaced, 'other parameter')} that the model does not use, "
            "so the weights were probably replaced or copied after it was built."
        )
        hint = "Build the optimizer after the last change to the model."
    elif left.thawed:
        message = f"{start} They were unfrozen after {left.optimizer or 'the optimizer'} was built."
        hint = "Add them with optimizer.add_param_group() when they are unfrozen."
    else:
        message = f"{start} " + ("That may be intended." if left.trained else "They keep their initial values.")
        hint = "Give them to the optimizer. If they are meant to stay fixed, say so with requires_grad_(False)."
    severity: Severity = "note" if left.trained and not (left.replaced or left.thawed) else "warning"
    return RULE.finding(severity, left.built, left.parameters.module, message, hint, details)


def judge_idle(left: LeftOut, ended: bool) -> Finding | None:
    """For an optimizer that has not stepped. Until the script has ended, its turn may yet come."""
    if not ended and left.passes < IDLE_PASSES:
        return None
    message = f"Gradients reach {left.parameters}, but the {left.optimizer} that holds them has never stepped."
    details = [f"They stayed the same for {count(left.passes, 'step')}."]
    severity: Severity = "warning" if ended and not left.trained else "note"
    return RULE.finding(severity, left.built, left.parameters.module, message, "Call its step().", details)


def judge_no_gradient(optimizer: str, step: Line, passes: int) -> Finding:
    message = (
        f"{optimizer} has stepped {UPDATES} times, but no parameter has ever had a gradient, so nothing is learned."
    )
    hint = "Call loss.backward() before step()."
    if passes:
        hint = "Compute the loss from the model's output, without .item(), .detach() or torch.tensor() on the way."
    return RULE.finding("warning", step, None, message, hint, [f"backward() has run {count(passes, 'time')}."])
