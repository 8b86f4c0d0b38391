"""Follows each backward pass to see whether its gradients last until they are used."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from types import FrameType

from torch import Tensor, nn
from torch.optim import Optimizer

from tdebug.diagnosis.loop_rule import Line
from tdebug.diagnosis.rules.loop import erased_gradient
from tdebug.diagnosis.rules.loop.erased_gradient import ErasedGradients, Loss
from tdebug.engine.capture.recorder import Recorder
from tdebug.engine.observer import Observer
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Pass
from tdebug.tensors import internals
from tdebug.training.loop.accesses import Access, Use
from tdebug.training.loop.context import LoopContext, OptimizerRecord, norm_of, parameters_of
from tdebug.training.loop.samples import evenly

WATCHED_GRADIENTS = 6


@dataclass
class _Result:
    """What one pass left on a few of one optimizer's parameters."""

    line: Line
    versions: dict[int, int]  # Of the parameters themselves, by their ids.
    roots: int  # How many root calls there had been.
    nonzero: bool = False
    erased: bool = False
    served_another: bool = False
    applied_by_hand: bool = False
    accesses: list[Access] | None = None
    next_line: Line | None = None
    may_serve_otherwise: bool = False  # It has other readers, or the next pass went through the same forward.

    def was_read(self) -> bool:
        """Clipping is part of a training step, but in a pass of its own it is a way to get the norm."""
        uses = {access.use for access in self.accesses or () if not (access.use is Use.OTHER and access.wrote)}
        return bool(uses - {Use.CLEAR, Use.CLIP}) or (Use.CLIP in uses and self.next_line != self.line)

    def cleared_at(self) -> Line | None:
        return next((each.line for each in reversed(self.accesses or ()) if each.use is Use.CLEAR or each.wrote), None)


@dataclass
class _Ledger:
    latest: _Result | None = None
    wasted: list[_Result] = field(default_factory=list)  # The last few since its last step.
    erased: int = 0
    streak: int = 0  # Of updates that lost a pass.
    has_applied: bool = False
    settled: bool = False  # It has been reported, or the script reads the gradients that it clears.


class ErasedObserver(Observer):
    def __init__(self, context: LoopContext) -> None:
        self._context = context
        self._ledgers: weakref.WeakKeyDictionary[OptimizerRecord, _Ledger] = weakref.WeakKeyDictionary()
        self._roots = 0

    def root_returned(self, call: Call) -> Iterable[Finding]:
        self._roots += 1
        return ()

    def _open(self) -> list[tuple[Optimizer, OptimizerRecord, _Ledger]]:
        pairs = list(self._context.optimizers.items()) if self._context.examining else []
        found = [(optimizer, record, self._ledgers.setdefault(record, _Ledger())) for optimizer, record in pairs]
        return [each for each in found if not each[2].settled]

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        context = self._context
        for optimizer, record, ledger in self._open():
            if record.reached and not context.engine.loop.in_optimizer:  # A closure's pass is the optimizer's own.
                chosen = evenly([p for p in parameters_of(optimizer) if id(p) in record.reached], WATCHED_GRADIENTS)
                versions = {id(each): internals.version(each) for each in chosen}
                result = ledger.latest = _Result(context.backward_line, versions, self._roots)
                context.read(partial(_norms, chosen), partial(_note_result, result))
                if ledger.streak or ledger.erased:
                    context.accesses.start()
                    result.may_serve_otherwise = _has_other_readers(context.engine.recorder)
        return ()

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        for optimizer, record, ledger in self._open():
            result, ledger.latest = ledger.latest, None
            if result and not result.served_another:
                result.next_line = self._context.backward_line
                result.may_serve_otherwise &= result.next_line != result.line
                result.may_serve_otherwise |= result.roots == self._roots
                self._look(optimizer, result)
                self._context.afterwards(partial(self._count, record, ledger, result, self._context.engine.loop.step))
        return ()

    def optimizer_began(self, optimizer: Optimizer, frame: FrameType | None) -> Iterable[Finding]:
        for other, _, ledger in self._open():
            if other is optimizer and ledger.latest:
                self._look(optimizer, ledger.latest)
        return ()

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        context = self._context
        context.findings.withdraw(erased_gradient.RULE.kind, (context.record_of(optimizer).built, Loss.NO_UPDATE))
        for other, record, ledger in self._open():
            if other is optimizer:
                last, ledger.latest = ledger.latest, None
                context.afterwards(
                    partial(self._judge, record, ledger, last, record.passes_applied, context.engine.loop.step)
                )
            elif ledger.latest and context.record_of(optimizer).reached:
                ledger.latest.served_another = True
                if ledger.streak:
                    context.accesses.start()
        return ()

    def script_ended(self) -> Iterable[Finding]:
        for record, ledger in self._ledgers.items():
            if not record.updates and ledger.erased > erased_gradient.UPDATES:
                self._report_no_update(record, ledger, self._context.engine.loop.step)
        return ()

    def _look(self, optimizer: Optimizer, result: _Result) -> None:
        chosen = [each for each in parameters_of(optimizer) if id(each) in result.versions]
        result.applied_by_hand = any(internals.version(each) != result.versions[id(each)] for each in chosen)
        if self._context.accessed is not None:
            result.accesses = self._context.accessed
        self._context.read(partial(_norms, chosen), partial(_note_erasure, result))

    def _count(self, record: OptimizerRecord, ledger: _Ledger, result: _Result, step: int) -> None:
        if not result.erased or result.applied_by_hand:
            return
        if result.was_read():
            # GradScaler reads what it then skips. Anything else is a method that works on the gradients itself.
            ledger.settled = all(access.use is not Use.UNSCALE for access in result.accesses or ())
            ledger.wasted, ledger.erased = [], 0
            return
        ledger.wasted, ledger.erased = [*ledger.wasted[-1:], result], ledger.erased + 1
        if ledger.erased == erased_gradient.PASSES_WITHOUT_UPDATE and not record.updates:
            self._report_no_update(record, ledger, step)

    def _report_no_update(self, record: OptimizerRecord, ledger: _Ledger, step: int) -> None:
        last = ledger.wasted[-1]
        if last.accesses is not None:
            evidence = ErasedGradients(Loss.NO_UPDATE, record.name, last.line, last.cleared_at(), ledger.erased, 0)
            self._context.findings.report(erased_gradient.judge(evidence), step, (record.built, Loss.NO_UPDATE))

    def _judge(self, record: OptimizerRecord, ledger: _Ledger, last: _Result | None, passes: int, step: int) -> None:
        loses_all = last is not None and last.erased and not last.applied_by_hand
        loses_all &= not (last and last.served_another and ledger.has_applied)
        ledger.has_applied |= last is not None and last.nonzero and not last.erased
        result, erased = last if loses_all else next(reversed(ledger.wasted), None), ledger.erased + loses_all
        ledger.wasted, ledger.erased, ledger.streak = [], 0, ledger.streak + 1 if result else 0
        if result is None:
            return
        self._context.keep_examining()
        if ledger.streak >= erased_gradient.UPDATES and (result.accesses is not None or loses_all):
            loss, ledger.settled = Loss.ALL if loses_all else Loss.SOME, True
            evidence = ErasedGradients(
                loss, record.name, result.line, result.cleared_at(), erased, passes, result.may_serve_otherwise
            )
            self._context.findings.report(erased_gradient.judge(evidence), step)


def _has_other_readers(recorder: Recorder) -> bool:
    """Whether the graph reaches an input, or has a hook of the user's."""
    hooked = any(value.hooked for call in recorder.recording.calls.values() for value in call.outputs())
    return hooked or not all(isinstance(leaf, nn.Parameter) for leaf in recorder.graph.leaves.values())


def _norms(parameters: list[Tensor]) -> list[Tensor]:
    return [norm_of(each.grad) for each in parameters if each.grad is not None]


def _note_result(result: _Result, norms: list[float]) -> None:
    result.nonzero = any(norms) and all(norm < float("inf") for norm in norms)  # To drop a NaN is no fault.


def _note_erasure(result: _Result, norms: list[float]) -> None:
    result.erased = result.nonzero and not any(norms)
