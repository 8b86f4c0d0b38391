"""Watches the loss and the gradient norm for a spike, and reports it just before an optimizer applies it."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType

from torch.optim import Optimizer

from tdebug.diagnosis.rules.loop import loss_spike
from tdebug.diagnosis.rules.loop.loss_spike import RULE, Evidence, Series, Spike
from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.observer import Observer
from tdebug.engine.replay.player import EarlierWeights
from tdebug.engine.replay.tape import Tape, TapeWriter
from tdebug.protocol.launch import Launch
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Pass
from tdebug.tensors import devices
from tdebug.training import origins, spike_causes
from tdebug.training.batches import Batches
from tdebug.training.findings import KIND_LIMIT
from tdebug.training.keeping import KeptStep, StepKeeper
from tdebug.training.loop.context import LoopContext
from tdebug.training.readings import optimizer_follows, unscaled_loss
from tdebug.training.recovery import Recovery
from tdebug.training.sampling import LayerSampler
from tdebug.training.timeline import Timeline

LOSS_LIMIT = 8


@dataclass
class _Loss:
    """The figures of one `backward()` line. A GAN has two, of unrelated sizes."""

    losses: Series = field(default_factory=lambda: Series("loss"))
    norms: Series = field(default_factory=lambda: Series("gradient norm"))


@dataclass
class _Step:
    size: int = 0  # Of the batch, in elements.
    trained: set[int] = field(default_factory=set)  # The ids of the models that were called with gradients on.
    consulted: set[int] = field(default_factory=set)  # And in train mode without.
    backward_pass: Pass | None = None
    loss_judged: bool = False


class SpikeWatch(Observer):
    """It must come after the sampler, and before `Readings`."""

    def __init__(
        self,
        context: LoopContext,
        launch: Launch,
        timeline: Timeline,
        sampler: LayerSampler,
        batches: Batches,
        keeper: StepKeeper,
        recovery: Recovery,
    ) -> None:
        self._context, self._engine, self._launch, self._timeline = context, context.engine, launch, timeline
        self._sampler, self._batches, self._keeper, self._recovery = sampler, batches, keeper, recovery
        self._losses: dict[object, _Loss] = {}
        self._step = _Step()
        self._marks = 0
        self._reported: deque[tuple[Evidence, Finding]] = deque()

    def root_began(self, call: Call, tree: ModuleTree) -> None:
        step = self._step
        if tree.parameters and call.grad_enabled:
            step.trained.add(id(tree))
            step.size += sum(value.layout.numel for value in call.inputs())
        elif tree.parameters and call.training:
            step.consulted.add(id(tree))

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        """One rank's loss is its own. Once the gradients are shared, the others would apply them without it."""
        if self._launch.stops_at(RULE.kind) and devices.rank_count() > 1:
            self._step.loss_judged = True
            loss, series = unscaled_loss(self._engine, backward_pass)[0], self._series(backward_pass)
            if loss and series and (spike := self._add(series.losses, loss.range())):
                self._report(spike, backward_pass)
        return ()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        self._step.backward_pass = backward_pass
        return () if optimizer_follows(self._engine) else self.history_expires()

    def optimizer_began(self, optimizer: Optimizer, frame: FrameType | None) -> Iterable[Finding]:
        return self.history_expires()

    def history_expires(self) -> Iterable[Finding]:
        backward_pass, self._step.backward_pass = self._step.backward_pass, None
        if backward_pass is not None:
            self._context.readings.check([], lambda: self._judge(backward_pass))
        return ()

    def step_ended(self) -> None:
        self._step = _Step()

    def _series(self, backward_pass: Pass) -> _Loss | None:
        if len(marks := self._timeline.marks) != self._marks:
            self._marks = len(marks)
            if marks[-1].kind == "rollback":  # The loss goes back to an earlier level.
                self._losses = {}
        place = backward_pass.file, backward_pass.line
        if place not in self._losses and len(self._losses) < LOSS_LIMIT:
            self._losses[place] = _Loss()
        return None if self._recovery.dropping else self._losses.get(place)

    def _add(self, series: Series, figures: list[float]) -> Spike | None:
        step = self._step
        # Ranks must agree about the gradient norm, and their batches may differ.
        size = step.size if series.metric == "loss" or devices.rank_count() == 1 else 0
        self_made = not step.trained.isdisjoint(step.consulted)
        return series.add(self._engine.loop.step, figures[0], size, self_made) if figures else None

    def _judge(self, backward_pass: Pass) -> None:
        if (loss := self._series(backward_pass)) is None:
            return
        losses, norms = (
            [figure for step, figure in self._timeline.curve(metric).readings[-1:] if step == backward_pass.step]
            for metric in ("loss", "gradnorm")
        )
        in_loss = None if self._step.loss_judged else self._add(loss.losses, losses)
        in_norm = self._add(loss.norms, norms)
        if spike := in_loss or in_norm:
            self._report(spike, backward_pass)

    def _report(self, spike: Spike, backward_pass: Pass) -> None:
        """Only if the user has asked for this is the model called again: its `forward` may do more than compute."""
        engine, findings, launch = self._engine, self._context.findings, self._launch
        caught = launch.stops_at(RULE.kind)
        if RULE.kind in launch.ignore or (len(self._reported) >= KIND_LIMIT and not caught):
            return
        evidence = Evidence(spike, self._context.backward_line)
        evidence.untried = "--catch loss-spike would have tried them"
        with suppress(Refusal), devices.errors_as_refusals():
            if backward_pass.done:
                self._sampler.catch_up(at_fault=True)
                self._context.readings.read()
                spike_causes.sample_by_gradient(engine, evidence)
                if (kept := self._keeper.keep_spike(backward_pass)) and kept.tape:
                    evidence.untried = f"rewind {spike.step} tries them"
        evidence.mover = spike_causes.first_mover(self._timeline.layers, spike)
        if caught or (launch.script and launch.script.check):
            self._experiment(evidence, None, backward_pass)
        finding = self._finding(evidence)
        if caught:
            origins.record_step(engine, backward_pass)
        if len(self._reported) >= KIND_LIMIT:
            oldest = self._reported.popleft()[0].spike
            findings.withdraw(RULE.kind, (oldest.step, oldest.metric))
        self._reported.append((evidence, finding))
        findings.report(finding, spike.step, (spike.step, spike.metric))

    def _experiment(self, evidence: Evidence, weights: EarlierWeights | None, source: Pass | Tape) -> None:
        try:
            with devices.errors_as_refusals():
                tape = source if isinstance(source, Tape) else TapeWriter(self._engine, source).tape
                spike_causes.experiment(self._engine, evidence, tape, weights, self._keeper.kept())
        except Refusal as refusal:
            evidence.untried = str(refusal)

    def _finding(self, evidence: Evidence) -> Finding:
        finding = loss_spike.judge(evidence)
        finding.step = evidence.spike.step
        self._batches.mark(finding)
        return finding

    def look_into(self, kept: KeptStep, weights: EarlierWeights) -> None:
        """The user has rewound to this step, so the model may be called again for a spike that it had."""
        for evidence, finding in self._reported:
            if evidence.spike.step == kept.step and kept.tape and evidence.crossing is None:
                sample, index = finding.sample, finding.details[: finding.dataset_index is not None]
                self._experiment(evidence, weights, kept.tape)
                fuller = loss_spike.judge(evidence)
                finding.message, finding.hint, finding.sample = fuller.message, fuller.hint, fuller.sample
                if fuller.sample != sample:
                    finding.dataset_index, index = None, []
                finding.details = index + fuller.details
                self._context.findings.on_change(None)
