"""lr-collapsed: the learning rate is next to nothing, and the run goes on."""

from dataclasses import dataclass

from tdebug.diagnosis.loop_rule import Line, LoopRule
from tdebug.diagnosis.messages import count, figure
from tdebug.protocol.views import Finding, Severity

UPDATES = 10
RULE = LoopRule("lr-collapsed", updates=UPDATES, causes=("update-lost",))
SHARE_OF_PEAK = 5e-5  # Four tenfold drops are still a schedule.
TINY = 1e-9  # For an optimizer whose steps are about as large as its learning rate.
WARM_UP_LIMIT = 2000  # Updates for which a warm-up that is stepped by epoch may stay at 0.


@dataclass
class RateHistory:
    """Of the highest rate among an optimizer's groups."""

    optimizer: str
    built: Line
    adaptive: bool = False
    rate: float = 0.0
    peak: float = 0.0
    updates: int = 0
    low: int = 0  # The latest updates in a row at which it was next to nothing, and not rising.
    scheduler: str = ""
    scheduler_line: Line | None = None  # Of its step; until then, of its construction.
    scheduler_steps: int = 0
    on_plateau: bool = False  # The scheduler lowers it only once learning has stopped.

    def add(self, rate: float) -> None:
        rising = self.updates > 0 and rate > self.rate
        self.rate, self.peak, self.updates = rate, max(self.peak, rate), self.updates + 1
        self.low = self.low + 1 if self.is_low and not rising else 0

    @property
    def is_low(self) -> bool:
        return self.rate <= self.peak * SHARE_OF_PEAK or (self.adaptive and self.rate < TINY)


def judge(history: RateHistory, ended: bool, others_learn: bool) -> Finding | None:
    """A schedule may end at nothing, so the low stretch must be a fair part of the run."""
    before = history.updates - history.low
    if history.low < max(UPDATES, before * (0.02 if history.rate <= 0 else 0.25)):
        return None
    subject, details = f"The learning rate of {history.optimizer}", []
    if before:
        message = (
            f"{subject} fell from {figure(history.peak)} to next to nothing in {count(before, 'update')}. "
            f"{history.low:,} updates later it is {figure(history.rate)}, so the weights no longer learn."
        )
        hint = "Match the schedule to the run: one that is written in epochs must be stepped once an epoch."
        certain = not history.on_plateau
    else:
        message = f"{subject} has been {figure(history.rate)} for all {history.low:,} updates, so nothing is learned."
        hint = "Look at the value that it is given, and at what the schedule returns."
        certain = (
            ended or not history.scheduler or history.scheduler_steps >= UPDATES - 1 or history.low >= WARM_UP_LIMIT
        )
    if history.scheduler:
        steps = count(history.scheduler_steps, "time")
        details.append(f"{history.scheduler} has stepped {steps} in {count(history.updates, 'update')}.")
    details.append(f"The optimizer was built at {history.built}.")
    # With several optimizers, a rate of exactly 0 is a way to freeze one part.
    severity: Severity = "warning" if certain and not (others_learn and history.rate == 0) else "note"
    return RULE.finding(severity, history.scheduler_line or history.built, None, message, hint, details)
