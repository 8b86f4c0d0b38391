"""replica-drift: weights that should be the same on two ranks are not."""

from dataclasses import dataclass

from tdebug.diagnosis.loop_rule import Line, LoopRule, Parameters
from tdebug.protocol.views import Finding

RULE = LoopRule("replica-drift", updates=2)


@dataclass
class Drift:
    ranks: tuple[int, int]
    step: int | None  # Whose update parted them. None if they differed before the first.
    seen_at: int  # The step at which `parameters` were compared one by one.
    parameters: Parameters
    total: int
    in_ddp: bool
    same_gradients: bool  # In that update.
    may_be_meant: bool  # As in local SGD.
    bypassed: bool  # DistributedDataParallel's own `forward` has never run.
    line: Line


def judge(drift: Drift) -> Finding:
    when = "before the first update" if drift.step is None else f"since the update of step {drift.step:,}"
    message = (
        f"The weights of ranks {drift.ranks[0]} and {drift.ranks[1]} should be equal, and have differed {when}. "
        f"The first parameter that differs is {drift.parameters.names[0]}."
    )
    why = "DistributedDataParallel wraps them" if drift.in_ddp else "the ranks share their gradients"
    details = [
        f"They should be equal because {why}.",
        f"At step {drift.seen_at:,}, {len(drift.parameters.names)} of {drift.total} differed: {drift.parameters}.",
    ]
    if drift.step is None:
        hint = "Start every rank from the same weights: seed alike, load the same file, or broadcast rank 0's."
    elif drift.bypassed:
        hint = "Call the DistributedDataParallel wrapper, and not the module inside it. Only then are gradients shared."
    elif drift.same_gradients:
        details.append("That update's gradients were the same on both.")
        hint = "Give every rank the same learning rate and optimizer state, and change no weight on one rank alone."
    else:
        details.append("That update's gradients already differed.")
        hint = "Do the same to the gradients on every rank, such as clipping, and share them before each update."
    if drift.may_be_meant:
        details.append("An update came after no_sync or a communication hook, so this may be meant, as in local SGD.")
    return RULE.finding(
        "note" if drift.may_be_meant else "warning", drift.line, drift.parameters.module, message, hint, details
    )
