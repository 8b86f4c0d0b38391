"""Follows each optimizer's learning rate, and whether its steps change the weights."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from numbers import Real

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tdebug.diagnosis.rules.loop import lr_collapsed, update_lost
from tdebug.diagnosis.rules.loop.lr_collapsed import RateHistory
from tdebug.engine.observer import Observer
from tdebug.protocol.views import Finding
from tdebug.training.loop.context import LoopContext, OptimizerRecord, is_torchs_own, parameters_of
from tdebug.training.loop.lines import script_line
from tdebug.training.loop.samples import evenly, sample, unchanged

SKIPPED_AT_FIRST = 16  # A fused optimizer is called even for the steps that GradScaler skips.


def rate_of(optimizer: Optimizer) -> float | None:
    """The highest among its groups. None if one is unknown, or on a device."""
    rates = [_number(group.get("lr")) for group in optimizer.param_groups]
    known = [rate for rate in rates if rate is not None]
    return max(known) if known and len(known) == len(rates) else None


def _number(rate: object) -> float | None:
    return float(rate) if isinstance(rate, float | Real) or (isinstance(rate, Tensor) and rate.is_cpu) else None


class RateObserver(Observer):
    def __init__(self, context: LoopContext) -> None:
        self._context = context
        self._histories: weakref.WeakKeyDictionary[OptimizerRecord, RateHistory] = weakref.WeakKeyDictionary()
        self._last_learned = -1  # The latest update of the run, by any optimizer, at a real rate.

    def history(self, optimizer: Optimizer) -> RateHistory:
        record = self._context.record_of(optimizer)
        if (history := self._histories.get(record)) is None:
            adaptive = all("eps" in group for group in optimizer.param_groups)
            history = self._histories[record] = RateHistory(record.name, record.built, adaptive)
        return history

    def optimizer_built(self, optimizer: Optimizer) -> None:
        self.history(optimizer).initial = rate_of(optimizer) or 0.0

    def scheduler_stepped(self, scheduler: LRScheduler) -> None:
        # A library's wrapper shares its groups with the optimizer that really steps.
        groups = scheduler.optimizer.param_groups
        for optimizer in [each for each in self._context.optimizers if each.param_groups is groups]:
            history = self.history(optimizer)
            history.scheduler, history.on_plateau = type(scheduler).__name__, isinstance(scheduler, ReduceLROnPlateau)
            history.scheduler_steps += history.updates > 0
            if isinstance(scheduler, ReduceLROnPlateau):
                soonest = (history.scheduler_steps + 1) * (scheduler.patience + 1 + scheduler.cooldown)
                history.never_improved = scheduler.last_epoch <= soonest
            if history.scheduler_steps < 2 or history.is_low:
                history.scheduler_line = script_line()

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        if (rate := rate_of(optimizer)) is None:
            return ()
        history = self.history(optimizer)
        was_low = history.low
        history.add(rate)
        if history.low:
            self._judge(history, ended=False)
        else:
            self._last_learned = self._context.updates
            if was_low:
                self._context.findings.withdraw(lr_collapsed.RULE.kind, history.built)
        return ()

    def script_ended(self) -> Iterable[Finding]:
        for history in self._histories.values():
            self._judge(history, ended=True)
        return ()

    def _judge(self, history: RateHistory, ended: bool) -> None:
        others_learn = self._context.updates - self._last_learned < history.low
        self._context.findings.report(lr_collapsed.judge(history, ended, others_learn), subject=history.built)


@dataclass
class _Window:
    """Some updates in a row, at a rate that has stopped rising."""

    rate: float | None
    updates: int = 0
    # Values, whether each has a gradient, and whether each is the same.
    samples: dict[int, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)


class RoundingObserver(Observer):
    """It looks once, and again whenever the rate has doubled. Later in a run, small steps are what is wanted."""

    def __init__(self, context: LoopContext, rates: RateObserver) -> None:
        self._context, self._rates = context, rates
        self._windows: weakref.WeakKeyDictionary[OptimizerRecord, _Window] = weakref.WeakKeyDictionary()

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        record, history = self._context.record_of(optimizer), self._rates.history(optimizer)
        window, rate = self._windows.get(record), history.rate if history.updates else None
        skips = hasattr(optimizer, "found_inf") and record.updates <= SKIPPED_AT_FIRST
        may_have_converged = isinstance(optimizer, LBFGS)  # It can do so in one step.
        if skips or may_have_converged or (history.is_low and rate is not None):
            return ()
        done = window is not None and window.updates > update_lost.UPDATES
        if window is None or (rate or 0) > (window.rate or 0) * (2 if done else 1):
            self._windows[record] = _Window(rate)
        elif not done:
            if window.updates == 0:
                self._context.attempt(partial(_begin, window, optimizer))
            elif window.updates == update_lost.UPDATES:
                chosen = [each for each in parameters_of(optimizer) if id(each) in window.samples]
                intended = history.may_be_warming_up or not is_torchs_own(optimizer)
                judge = partial(self._judge, record, window.rate, intended, chosen, self._context.engine.loop.step)
                self._context.read(partial(_figures, window, chosen), judge)
            elif window.updates in (1, 3, 7):  # A weight may move and come back.
                self._context.attempt(partial(_compare, window, parameters_of(optimizer)))
            window.updates += 1
        return ()

    def _judge(
        self,
        record: OptimizerRecord,
        rate: float | None,
        may_be_intended: bool,
        chosen: list[Tensor],
        step: int,
        figures: list[float],
    ) -> None:
        rows = [row for row in zip(chosen, figures[::3], figures[1::3], figures[2::3]) if row[1]]
        if not rows:
            return
        share = sum(p.numel() * stuck for p, _, stuck, _ in rows) / sum(p.numel() * moved for p, moved, _, _ in rows)
        rows.sort(key=lambda row: -row[2] / row[1])
        worst, trained, stuck, size = rows[0]
        if not update_lost.is_lost(share, stuck / trained, worst.dtype):
            self._context.findings.withdraw(update_lost.RULE.kind, record.built)
            return
        names = self._context.describe([p for p, trained, stuck, _ in rows if stuck / trained >= update_lost.SHARE])
        evidence = update_lost.StuckWeights(
            record.name, record.built, rate, may_be_intended, names, worst.dtype, size / stuck, stuck / trained, share
        )
        self._context.findings.report(update_lost.judge(evidence), step, record.built)


def _begin(window: _Window, optimizer: Optimizer) -> None:
    groups = [group for group in optimizer.param_groups if _number(group.get("lr")) != 0]  # Or it is frozen.
    for parameter in evenly([each for group in groups for each in group["params"] if each.grad is not None]):
        if (weights := sample(parameter)) is not None:
            stuck = torch.ones_like(weights, dtype=torch.bool)
            window.samples[id(parameter)] = weights.clone(), ~stuck, stuck


def _compare(window: _Window, parameters: list[Tensor]) -> None:
    for parameter in parameters:
        if id(parameter) in window.samples:
            before, trained, same = window.samples[id(parameter)]
            same &= unchanged(parameter, before)
            gradient = None if parameter.grad is None else sample(parameter.grad)
            if gradient is not None and (gradient.shape, gradient.device) == (before.shape, before.device):
                trained |= (gradient != 0) & gradient.isfinite() & (before != 0)  # A weight of 0 may be pruned.


def _figures(window: _Window, parameters: list[Tensor]) -> list[Tensor]:
    """For each: the shares that have a gradient and that are stuck, and the latter times their mean size."""
    _compare(window, parameters)
    samples, window.samples = [window.samples[id(each)] for each in parameters], {}
    rows = ((trained, trained & same, before.abs() * (trained & same)) for before, trained, same in samples)
    return [column.float().mean() for row in rows for column in row]
