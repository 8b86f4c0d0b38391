"""nonfinite-update: an optimizer wrote NaN or Inf into the weights, from finite gradients."""

from dataclasses import dataclass
from typing import Any

import torch

from tdebug.diagnosis.loop_rule import Line, LoopRule
from tdebug.diagnosis.messages import count, figure
from tdebug.protocol.views import Finding
from tdebug.recording.log import ModuleInfo

RULE = LoopRule("nonfinite-update", updates=1, causes=("nonfinite-forward", "nonfinite-backward"))


@dataclass
class BadUpdate:
    optimizer: str
    line: Line  # Of its step.
    built: Line
    settings: dict[str, Any]  # Of the parameter's group.
    parameter: str  # The first that is bad. The fields down to `size` are about it.
    module: ModuleInfo | None
    dtype: torch.dtype
    bad: int
    size: int
    parameters: int  # How many are bad.
    bad_state: list[str]  # The names of the optimizer's own tensors for it that are not finite.


def eps_vanishes(settings: dict[str, Any], dtype: torch.dtype) -> bool:
    eps = settings.get("eps")
    if not (isinstance(eps, int | float) and dtype.is_floating_point):
        return False
    return eps <= torch.finfo(dtype).tiny * torch.finfo(dtype).eps / 2


def judge(update: BadUpdate) -> Finding:
    why, hint = _reason(update)
    message = f"{update.optimizer} wrote NaN or Inf into {update.parameter}, from finite gradients. {why}"
    details = [
        f"{update.bad:,} of its {update.size:,} elements are bad; {count(update.parameters, 'parameter')} in all.",
        f"The optimizer was built at {update.built}.",
    ]
    return RULE.finding("error", update.line, update.module, message, hint, details)


def _reason(update: BadUpdate) -> tuple[str, str]:
    settings, dtype = update.settings, str(update.dtype).removeprefix("torch.")
    for name, setting in settings.items():
        if isinstance(setting, float) and not abs(setting) < float("inf"):
            return f"Its {name} is {figure(setting)}.", f"Look at the code that computes {name}."
    if settings.get("eps") == 0:
        return "Its eps is 0, so it divides by zero where a gradient is 0.", "Give it an eps above 0."
    if eps_vanishes(settings, update.dtype):
        why = f"Its eps of {figure(settings['eps'])} is 0 in {dtype}, so it divides by zero where a gradient is tiny."
        return why, "Keep the weights in float32 and use torch.autocast, or raise eps to 1e-4 or more."
    if update.bad_state:
        why = f"Its state holds one too: {', '.join(update.bad_state)}."
        return why, f"Look for gradients too large for {dtype}, or a bad state loaded from a checkpoint."
    rate = f", at a learning rate of {figure(settings['lr'])}" if isinstance(settings.get("lr"), float) else ""
    why = f"Either the step overflowed {dtype}{rate}, or the optimizer's own arithmetic is undefined there."
    return why, "Lower the learning rate or clip the gradients. In your own optimizer, look at each division and root."
