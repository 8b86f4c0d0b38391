"""update-lost: the optimizer's steps are too small for the weights' dtype, and are rounded away."""

from dataclasses import dataclass

import torch

from tdebug.diagnosis.loop_rule import Line, LoopRule, Parameters
from tdebug.diagnosis.messages import figure
from tdebug.protocol.views import Finding, Severity

UPDATES = 16
RULE = LoopRule("update-lost", updates=UPDATES + 2)
SHARE = 1 / 3  # Of the weights that get a gradient.
WIDE_SHARE = 0.9  # In float32, some steps are always too small to matter.
FROZEN_SHARE = 0.99  # Of one parameter.


@dataclass
class StuckWeights:
    optimizer: str
    built: Line
    rate: float | None
    may_be_intended: (
        bool  # It is a warm-up, or an optimizer that may carry the lost part over, as Kahan summation does.
    )
    parameters: Parameters  # Those that are most affected, the worst first. The next three fields are of that one.
    dtype: torch.dtype
    size: float  # The mean magnitude of its stuck elements.
    worst_share: float
    share: float


def is_lost(share: float, worst_share: float, dtype: torch.dtype) -> bool:
    return share >= WIDE_SHARE if dtype.itemsize > 2 else share >= SHARE or worst_share >= FROZEN_SHARE


def judge(stuck: StuckWeights) -> Finding:
    dtype = str(stuck.dtype).removeprefix("torch.")
    rate = "" if stuck.rate is None else f" at a learning rate of {figure(stuck.rate)}"
    message = (
        f"{stuck.share:.0%} of the weights that get a gradient did not change in {UPDATES} updates: the steps of "
        f"{stuck.optimizer}{rate} round away in {dtype}. It is worst in {stuck.parameters}."
    )
    gap = stuck.size * torch.finfo(stuck.dtype).eps
    details = [
        f"In {stuck.parameters.names[0]}, {stuck.worst_share:.0%} are stuck. Their size is about "
        f"{stuck.size:.2g}, where the values of {dtype} are up to {gap:.1e} apart.",
        "The shares are estimated from a sample.",
    ]
    hint = "Raise the learning rate, or look at why the gradients are so small beside the weights."
    if stuck.dtype.itemsize <= 2:
        hint = "Keep the weights in float32, and get the speed from torch.autocast."
    severity: Severity = "warning" if stuck.share >= SHARE and not stuck.may_be_intended else "note"
    return RULE.finding(severity, stuck.built, stuck.parameters.module, message, hint, details)
