"""lr-collapsed: the learning rate is next to nothing, and the run goes on."""

from dataclasses import dataclass

from tdebug.diagnosis.loop_rule import Line, LoopRule
from tdebug.diagnosis.messages import count, figure
from tdebug.protocol.views import Finding, Severity

UPDATES = 10
RULE = LoopRule("lr-collapsed", updates=UPDATES, causes=("update-lost",))
SHARE_OF_PEAK = 5e-5  # Four tenfold drops are still a schedule.
USEFUL, USEFUL_IF_ADAPTIVE = 1e-5, 1e-6  # Whatever the peak was, as after a search for the rate.
TINY = 1e-9  # For an optimizer whose steps are about as large as its learning rate.
WARM_UP_LIMIT = 2000  # Updates for which a warm-up that is stepped by epoch may stay at 0.


@dataclass
class RateHistory:
    """Of the highest rate among an optimizer's groups."""

    optimizer: str
    built: Line
    adaptive: bool = False
    initial: float = 0.0  # As the optimizer was built.
    rate: float = 0.0
    peak: float = 0.0
    updates: int = 0
    low: int = 0  # The latest updates in a row at which it was next to nothing, and not rising.
    changes: int = 0
    held: int = 0  # For how many updates it has had its value.
    stage: int = 0  # And the value before: an epoch's length, if it is scheduled by epoch.
    scheduler: str = ""
    scheduler_line: Line | None = None  # Of its step; until then, of its construction.
    scheduler_steps: int = 0
    on_plateau: bool = False  # The scheduler lowers it only once learning has stopped.
    never_improved: bool = False  # In that scheduler's view.

    def add(self, rate: float) -> None:
        rising = self.updates > 0 and rate > self.rate
        if self.updates and rate != self.rate:
            self.changes, self.stage, self.held = self.changes + 1, self.held, 0
        self.rate, self.peak, self.updates, self.held = rate, max(self.peak, rate), self.updates + 1, self.held + 1
        self.low = self.low + 1 if self.is_low and not rising else 0

    @property
    def is_low(self) -> bool:
        limit = min(self.peak * SHARE_OF_PEAK, USEFUL_IF_ADAPTIVE if self.adaptive else USEFUL)
        return self.rate <= limit or (self.adaptive and self.rate < TINY)

    @property
    def may_be_warming_up(self) -> bool:
        """It has been set far below the rate that the optimizer was built with, and has never fallen."""
        return self.rate == self.peak <= self.initial / 4 and self.initial > 0


def judge(history: RateHistory, ended: bool, others_learn: bool) -> Finding | None:
    """A schedule may end at nothing, so the low stretch must outlast one stage and be a fair part of the run."""
    before, rate = history.updates - history.low, history.rate
    stage = history.stage + 1 if history.changes > 1 and rate >= 0 else 0
    if history.low < max(UPDATES, stage, before * (0.02 if rate <= 0 else 0.25)):
        return None
    subject, details = f"The learning rate of {history.optimizer}", []
    outcome = "each step makes the loss worse" if rate < 0 else "nothing is learned"
    if before:
        message = (
            f"{subject} fell from {figure(history.peak)} to next to nothing in {count(before, 'update')}. "
            f"{history.low:,} updates later it is {figure(rate)}, so {outcome}."
        )
        hint = "Match the schedule to the run: one that is written in epochs must be stepped once an epoch."
        certain = not history.on_plateau or history.never_improved
    else:
        message = f"{subject} has been {figure(rate)} for all {history.low:,} updates, so {outcome}."
        hint = "Look at the value that it is given, and at what the schedule returns."
        awaits_epoch = history.scheduler_steps < UPDATES - 1 and (history.scheduler or history.may_be_warming_up)
        certain = ended or not awaits_epoch or history.low >= WARM_UP_LIMIT
    if history.on_plateau:
        details.append(f"{history.scheduler} has lowered it {count(history.scheduler_steps, 'time')}.")
        if history.never_improved:
            hint = "Its metric has hardly ever improved. Is its mode right: min for a loss, max for a score?"
    elif history.scheduler:
        steps = count(history.scheduler_steps, "time")
        details.append(f"{history.scheduler} has stepped {steps} in {count(history.updates, 'update')}.")
    details.append(f"The optimizer was built at {history.built}.")
    # With several optimizers, a rate of exactly 0 is a way to freeze one part.
    severity: Severity = "warning" if certain and not (others_learn and rate == 0) else "note"
    return RULE.finding(severity, history.scheduler_line or history.built, None, message, hint, details)
