"""Checks that the weights are still finite after an optimizer's step."""

import math
import weakref
from collections.abc import Callable, Iterable
from types import FrameType

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from tdebug.diagnosis.rules.loop import nonfinite_update
from tdebug.engine.observer import Observer
from tdebug.protocol.views import Finding
from tdebug.tensors.layout import dense_parts
from tdebug.tensors.statistics import all_finite, norms_by_device, summarize
from tdebug.training.loop.context import LoopContext, OptimizerRecord, parameters_of

_FACTORS = ("lr", "eps", "momentum", "weight_decay")


class UpdateObserver(Observer):
    """On a device the figure comes with the next step's wait, unless the optimizer's settings foretell the fault."""

    def __init__(self, context: LoopContext, gradients_were_finite: Callable[[], bool]) -> None:
        self._context, self._gradients_were_finite = context, gradients_were_finite
        # Whether each optimizer's weights were finite at the latest look.
        self._finite: weakref.WeakKeyDictionary[OptimizerRecord, bool] = weakref.WeakKeyDictionary()
        self._unseen: weakref.WeakSet[OptimizerRecord] = weakref.WeakSet()  # Their latest update was not looked at.
        # The id of each one's state, which `load_state_dict` replaces.
        self._states: weakref.WeakKeyDictionary[OptimizerRecord, int] = weakref.WeakKeyDictionary()

    def optimizer_began(self, optimizer: Optimizer, frame: FrameType | None) -> Iterable[Finding]:
        record = self._context.record_of(optimizer)
        same_state, self._states[record] = self._states.get(record) == id(optimizer.state), id(optimizer.state)
        if same_state and not self._context.examining and _keeps_weights_finite(optimizer):
            self._unseen.add(record)
        elif not record.updates or record in self._unseen:
            self._unseen.discard(record)
            self._look(optimizer, may_blame=False)
        return ()

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        may_blame, record = self._gradients_were_finite(), self._context.record_of(optimizer)
        if record.updates == 1 and record in self._finite and _divides_by_zero(optimizer):
            self._judge(optimizer, may_blame, self._context.engine.loop.step)
        elif record not in self._unseen:
            self._look(optimizer, may_blame)
        return ()

    def _look(self, optimizer: Optimizer, may_blame: bool) -> None:
        record, step = self._context.record_of(optimizer), self._context.engine.loop.step
        reference = weakref.ref(optimizer)

        def arrived(norms: list[float]) -> None:
            if all(map(math.isfinite, norms)):
                self._finite[record] = True
            elif self._finite.get(record, True) and (alive := reference()):
                self._judge(alive, may_blame, step)

        self._context.read(lambda: norms_by_device(parameters_of(optimizer)), arrived)

    def _judge(self, optimizer: Optimizer, may_blame: bool, step: int) -> None:
        record = self._context.record_of(optimizer)
        was_finite, self._finite[record] = self._finite.get(record), all_finite(parameters_of(optimizer))
        if may_blame and was_finite and not self._finite[record]:
            self._context.findings.report(nonfinite_update.judge(self._evidence(optimizer, record)), step)

    def _evidence(self, optimizer: Optimizer, record: OptimizerRecord) -> nonfinite_update.BadUpdate:
        bad = [(each, group) for group in optimizer.param_groups for each in group["params"] if not all_finite([each])]
        parameter, group = bad[0]
        described = self._context.describe([parameter])
        parts, state = dense_parts([parameter]), optimizer.state.get(parameter, {})
        return nonfinite_update.BadUpdate(
            optimizer=record.name,
            line=record.line,
            built=record.built,
            settings=group,
            parameter=described.names[0],
            module=described.module,
            dtype=parameter.dtype,
            bad=sum(stats.nan + stats.inf for stats in map(summarize, parts)),
            size=sum(part.numel() for part in parts),
            parameters=len(bad),
            bad_state=[str(key) for key, held in state.items() if isinstance(held, Tensor) and not all_finite([held])],
        )


def _keeps_weights_finite(optimizer: Optimizer) -> bool:
    """Given finite gradients and sound state. Then reading every weight after every step would be wasted."""
    return type(optimizer) in (SGD, Adam, AdamW) and all(
        all(type(group[key]) in (int, float) and 0 <= group[key] <= 1 for key in _FACTORS if key in group)
        and group.get("eps", 1) >= 1e-20
        and not any(each.dtype is torch.float16 for each in group["params"])
        for group in optimizer.param_groups
    )


def _divides_by_zero(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    return any(nonfinite_update.eps_vanishes(group, each.dtype) for group in groups for each in group["params"])
