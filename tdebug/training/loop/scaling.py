"""Compares the gradients that backward made with those that the optimizer gets, under GradScaler."""

import math
from collections.abc import Iterable
from functools import partial
from types import FrameType

import torch
from torch import Tensor
from torch.optim import Optimizer

from tdebug.diagnosis.loop_rule import Line
from tdebug.diagnosis.rules.loop import clipped_while_scaled
from tdebug.diagnosis.rules.loop.clipped_while_scaled import ScaledUpdate
from tdebug.engine.observer import Observer
from tdebug.protocol.views import Finding
from tdebug.recording.log import Pass
from tdebug.recording.values import Value
from tdebug.tensors.layout import dense_parts
from tdebug.tensors.statistics import norms_by_device
from tdebug.training.loop.accesses import Access, Use
from tdebug.training.loop.context import LoopContext, parameters_of
from tdebug.training.readings import GradientNorm, gradients_of, unscaled_loss

UPDATE_LIMIT = 24  # Clipping that comes too early does so from the first step.


class ScalingObserver(Observer):
    def __init__(self, context: LoopContext) -> None:
        self._context, self._readings = context, context.readings
        self._latest: tuple[GradientNorm, Value] | None = None  # After the latest pass, with the scale.
        self._shrunk: list[ScaledUpdate] = []
        self._updates = 0

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        scale = unscaled_loss(self._context.engine, backward_pass)[1] if self._updates < UPDATE_LIMIT else None
        self._latest = (self._readings.gradient_norm(backward_pass), scale) if scale else None
        if scale and self._shrunk:
            self._context.accesses.start()
        return ()

    def optimizer_began(self, optimizer: Optimizer, frame: FrameType | None) -> Iterable[Finding]:
        context, latest, self._latest = self._context, self._latest, None
        if latest is None:
            return ()
        self._updates += 1
        norm, scale = latest
        own = set(map(id, parameters_of(optimizer)))
        leaves = context.engine.recorder.leaves()
        # A fused optimizer divides the scale out itself, and another optimizer's turn has yet to come.
        fused = getattr(optimizer, "grad_scale", None) is not None
        unscaled = [] if fused else gradients_of(each for each in leaves if id(each) in own)
        scaled = gradients_of(each for each in leaves if fused or id(each) not in own)
        judge = partial(self._judge, norm, scale, _changed_at(context.accessed or []), context.engine.loop.step)
        self._readings.record([*norm.values, scale], lambda: None)
        context.read(lambda: [*_figures(unscaled), *_figures(scaled)], judge)
        return ()

    def _judge(self, norm: GradientNorm, scale: Value, line: Line | None, step: int, figures: list[float]) -> None:
        factor = next(iter(scale.range()), 0.0)
        if not (factor and norm.known and math.isfinite(norm.figure())):
            return
        applied, largest = math.hypot(figures[0], figures[2] / factor), max(figures[1], figures[3] / factor)
        update = ScaledUpdate(factor, norm.figure() / factor, applied, largest, line)
        self._shrunk = [*self._shrunk, update][-clipped_while_scaled.UPDATES :] if update.shrank else []
        if self._shrunk:
            self._context.findings.report(clipped_while_scaled.judge(self._shrunk), step)


def _figures(gradients: list[Tensor]) -> list[Tensor]:
    """Their norm, and their largest magnitude."""
    parts = [part for part in dense_parts(gradients) if part.numel() and part.is_floating_point()]
    if not parts:
        return [torch.zeros((), device="cpu")] * 2
    device = parts[0].device
    norms = torch.stack([norm.to(device) for norm in norms_by_device(parts)])
    ends = torch.stack([end.float().to(device) for part in parts for end in (part.amin(), part.amax())])
    return [norms.norm(), ends.abs().amax()]


def _changed_at(accesses: list[Access]) -> Line | None:
    """What wrote to the gradients before GradScaler first read them. A write through `.data` leaves no sign."""
    uses = [access.use for access in accesses]
    first = uses.index(Use.UNSCALE) if Use.UNSCALE in uses else 0
    before, after = accesses[:first], [each for each in accesses[first:] if each.use is not Use.UNSCALE]
    if any(each.wrote or each.use is Use.CLIP for each in after):
        return None
    writers = [each for each in before if each.wrote] or ([] if after else before)
    return writers[-1].line if writers else None
