"""Follows each gradient from one update to the next, to see whether it is cleared."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from tdebug.diagnosis.loop_rule import Line
from tdebug.diagnosis.rules.loop import stale_gradient
from tdebug.engine.observer import Observer
from tdebug.protocol.views import Finding
from tdebug.recording.log import Pass
from tdebug.training.loop.context import LoopContext, OptimizerRecord, Stamp, norm_of, parameters_of, stamp_of
from tdebug.training.loop.samples import changes, evenly, take_samples

HAND_WRITTEN_PASSES = 64


@dataclass
class _Leftovers:
    """The gradients that an update left behind, by the id of their parameter."""

    stamps: dict[int, Stamp]  # Those that nothing but backward has touched since.
    source: tuple[OptimizerRecord, Line] | None = None  # Another optimizer and its pass, if they come from that.
    norms: dict[int, float] = field(default_factory=dict)  # As the latest pass began. `.data.zero_()` leaves no stamp.
    zeroed: set[int] = field(default_factory=set)

    def measured(self, keys: list[int], norms: list[float]) -> None:
        self.norms = dict(zip(keys, norms))
        self.zeroed.update(key for key, norm in self.norms.items() if not norm)


class StaleObserver(Observer):
    def __init__(self, context: LoopContext) -> None:
        self._context = context
        self._left: dict[OptimizerRecord, _Leftovers] = {}
        self._counts: dict[OptimizerRecord, int] = {}  # Of updates that applied a stale gradient.

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        if not self._context.examining:
            self._left, self._counts = {}, {}
        for optimizer, record in list(self._context.optimizers.items()) if self._left else ():
            if left := self._left.get(record):
                kept = [
                    p for p in parameters_of(optimizer) if id(p) in left.stamps and left.stamps[id(p)] == stamp_of(p)
                ]
                left.stamps = {id(each): left.stamps[id(each)] for each in kept}
                if not kept:
                    del self._left[record]
                    continue
                self._context.read(partial(_gradient_norms, kept), partial(left.measured, list(left.stamps)))
        return ()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        for optimizer, record in list(self._context.optimizers.items()) if self._left else ():
            if left := self._left.get(record):
                left.stamps = _stamps([each for each in parameters_of(optimizer) if id(each) in left.stamps])
        return ()

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        context, record = self._context, self._context.record_of(optimizer)
        if not context.examining:
            return ()
        left, parameters = self._left.pop(record, None), parameters_of(optimizer)
        now = _stamps(parameters)
        if left and not (left.source and left.source[0].reached):
            # A gradient that the script has assigned since, or that no pass ever reached, is its own.
            same = {key for key, stamp in left.stamps.items() if key in now and now[key][0] == stamp[0]}
            kept = [each for each in parameters if id(each) in same and id(each) in record.ever_reached]
            context.afterwards(
                partial(self._judge, record, left, kept, context.backward_line, context.engine.loop.step)
            )
        self._left[record] = _Leftovers(now)
        for other, other_record in list(context.optimizers.items()) if record.reached else ():
            if other_record.reached and other_record not in self._left and other_record.passes:
                stamps = {key: stamp for key, stamp in _stamps(parameters_of(other)).items() if key not in now}
                self._left[other_record] = _Leftovers(stamps, (record, context.backward_line))
        return ()

    def _judge(self, record: OptimizerRecord, left: _Leftovers, kept: list[Tensor], line: Line, step: int) -> None:
        stale = [each for each in kept if id(each) in left.norms and id(each) not in left.zeroed]
        if not stale:
            return
        count = self._counts[record] = self._counts.get(record, 0) + 1
        if count < stale_gradient.UPDATES:
            self._context.keep_examining()
        elif count == stale_gradient.UPDATES:
            norm = math.hypot(*(left.norms[id(each)] for each in stale))
            evidence = stale_gradient.StaleGradients(
                line, self._context.describe(stale), norm, record.name, record.line
            )
            evidence.leaked_from = left.source[1] if left.source else None
            self._context.findings.report(stale_gradient.judge(evidence), step, (line, evidence.parameters.names[0]))


class HandWrittenObserver(Observer):
    """With no optimizer, an update shows as a change in the weights between two passes."""

    def __init__(self, context: LoopContext) -> None:
        self._context = context
        self._stamps: dict[int, Stamp] = {}
        self._samples: dict[int, Tensor] = {}
        self._streak = 0

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        context, stamps, before = self._context, self._stamps, self._samples
        self._stamps, self._samples = {}, {}
        if not stamps:
            return ()
        kept = evenly([p for p in context.engine.recorder.leaves() if id(p) in stamps and stamps[id(p)] == stamp_of(p)])

        def measure() -> list[Tensor]:
            self._samples = take_samples(kept)
            kept[:] = [each for each in kept if id(each) in before]
            return [*_gradient_norms(kept), *changes(kept, before)]

        context.read(measure, partial(self._judge, kept, context.backward_line, context.engine.loop.step))
        return ()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        if self._context.passes <= HAND_WRITTEN_PASSES and not self._context.optimizers:
            self._stamps = _stamps(evenly([each for each in self._context.engine.recorder.leaves() if each.is_leaf]))
        return ()

    def _judge(self, kept: list[Tensor], line: Line, step: int, figures: list[float]) -> None:
        norms, shares = figures[: len(kept)], figures[len(kept) :]
        stale = [(each, norm) for each, norm, changed in zip(kept, norms, shares) if norm and changed]
        if not kept or any(shares):  # Or else it is accumulating.
            self._streak = self._streak + 1 if stale else 0
        if stale and self._streak == stale_gradient.UPDATES:
            names = self._context.describe([each for each, _ in stale])
            evidence = stale_gradient.StaleGradients(line, names, math.hypot(*(norm for _, norm in stale)))
            self._context.findings.report(stale_gradient.judge(evidence), step)


def _stamps(parameters: list[Tensor]) -> dict[int, Stamp]:
    return {id(each): stamp for each in parameters if (stamp := stamp_of(each))}


def _gradient_norms(parameters: list[Tensor]) -> list[Tensor]:
    return [norm_of(each.grad) for each in parameters]
