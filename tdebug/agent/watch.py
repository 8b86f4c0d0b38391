"""Stops the program once a NaN or Inf is certain to do harm, and finds where it began.

While a run is only watched, just its outputs, loss and final gradients are checked. When one is bad the root call
is made again, recorded in full, before any weight has changed.
"""

import math
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tdebug.agent.curves import Curve
from tdebug.diagnosis import explain_failure, ignored, trace_gradient, trace_nonfinite
from tdebug.engine.again import repeat
from tdebug.engine.control import Hit
from tdebug.engine.recorder import Recorder
from tdebug.engine.replay import Snapshot
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding, Point, Severity
from tdebug.recording.gradients import gradient_of
from tdebug.recording.log import Call, Pass
from tdebug.recording.values import Value
from tdebug.tensors import internals
from tdebug.tensors.internals import Quiet
from tdebug.tensors.statistics import all_finite, norms_by_device

if TYPE_CHECKING:
    from tdebug.agent.session import Session

REPEAT_LIMIT = 16


class Watch:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self.catching = session.launch.catch
        self.reset()

    def reset(self) -> None:
        self._losses, self._norms = Curve(), Curve()
        self._reported_step = -1
        self._scale = 1.0
        self._suspect: tuple[Recorder, Pass, list[Tensor]] | None = None  # Bad gradients that may yet be skipped.
        self._harmless: set[int] = set()  # Roots whose NaNs are deliberate.

    def curves(self) -> dict[str, Any]:
        return {"losses": list(self._losses.points), "gradient_norms": list(self._norms.points)}

    def show_curves(self, losses: list[Point], gradient_norms: list[Point]) -> None:
        """Those of a saved recording."""
        self._losses.points, self._norms.points = losses, gradient_norms

    @property
    def _on(self) -> bool:
        engine = self._session.engine
        return self.catching and engine.settings.watch and self._reported_step != engine.step

    def _report(self, finding: Finding | None) -> Finding | None:
        if finding is None or ignored(finding, self._session.launch.ignore):
            return None
        self._reported_step = self._session.engine.step
        return finding

    def returned(self, call: Call) -> Finding | None:
        engine = self._session.engine
        outputs, script = call.outputs(), engine.settings.script
        part_of_a_model = call.name and any(value.edge for value in outputs)  # Its loss will tell.
        if not self._on or part_of_a_model or id(call.module) in self._harmless:
            return None
        if script and next(engine.recorder.callables[call.id].parameters(), None) is None:
            return None  # A metric or a loss, whose NaN the script may well skip.
        with Quiet():
            for value in outputs:
                if value.has_nan() if script else not value.finite():
                    if finding := self._report(self._forward(value)):
                        return finding
                    self._harmless.add(id(call.module))
        return None

    def backward_begins(self, this: Pass) -> Finding | None:
        engine, loss = self._session.engine, this.loss
        with Quiet():
            if self._suspect and all_finite(_gradients(self._suspect[2])):
                self._suspect = None
            if loss is None:
                return None
            self._scale = 1.0
            if (maker := engine.recording.get(loss.producer)) and maker.scales_loss:
                loss, scale = maker.inputs()[:2]
                self._scale = float(scale.read())
            if not loss.layout.floating or loss.missing():
                return None
            figure = float(loss.read().real)
            self._losses.add(engine.step, figure)
            return self._report(self._forward(loss)) if self._on and not math.isfinite(figure) else None

    def backward_ended(self, this: Pass) -> Finding | None:
        engine = self._session.engine
        if not engine.settings.watch:
            return None
        recorder = engine.recorder
        known = {id(p): p for family in recorder.families.values() for p in family.parameters}
        leaves = [*known.values(), *(leaf for key, (leaf, _) in recorder.graph.leaves.items() if key not in known)]
        with Quiet():
            gradients = _gradients(leaves)
            norm = math.hypot(*norms_by_device(gradients))
            self._norms.add(engine.step, norm / (self._scale or 1.0))
            if math.isfinite(norm) or not self._on or all_finite(gradients):
                return None
            # GradScaler or the script itself may skip or mend these. A closure's step, though, is already under way.
            deferred = self._scale != 1.0 or (internals.an_optimizer_exists() and not engine.in_optimizer)
            if engine.settings.script and deferred:
                self._suspect = self._suspect or (recorder, this, leaves)
                return None
            return self._report(self._backward(this, leaves))

    def optimizer_steps(self, optimizer: torch.optim.Optimizer, frame: FrameType | None) -> Finding | None:
        if not self._on or hasattr(optimizer, "found_inf"):  # A fused one skips by itself.
            return None
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        with Quiet():
            gradients = _gradients(parameters)
            if math.isfinite(math.hypot(*norms_by_device(gradients))) or all_finite(gradients):
                return None
            if self._suspect is None:
                return self._report(self._after_backward(parameters, frame))
            self._session.engine.recorder, this, _ = self._suspect
            self._suspect = None
            return self._report(self._backward(this, parameters))

    def failed(self, error: BaseException) -> Hit:
        """The place for a post-mortem."""
        engine = self._session.engine
        hit = engine.note_failure(error)
        failure = engine.recording.failure
        assert failure is not None
        with Quiet():
            watched = next((s for s in self._watched() if s.call.id == failure.call), None)
            if watched and not isinstance(error, MemoryError | torch.OutOfMemoryError):
                again = self._repeat(watched, engine.recording.passes[-1] if failure.node else None)
                if again is not None and engine.refine_failure(again):
                    hit.event = engine.last_event()
            hit.finding = explain_failure(engine.recording)
        return hit

    def _watched(self) -> list[Snapshot]:
        return [s for s in self._session.engine.recorder.snapshots if s.watched and s.call.repeat is None]

    def _repeat(self, snapshot: Snapshot, this: Pass | None) -> Call | None:
        try:
            return repeat(self._session.engine, snapshot, this)
        except Refusal as refusal:
            snapshot.call.note(f"it could not be called again: {refusal}")
            return None

    def _forward(self, value: Value) -> Finding | None:
        watched = self._watched()
        bad = [snapshot for snapshot in watched if not all(output.finite() for output in snapshot.call.outputs())]
        for snapshot in bad[:REPEAT_LIMIT] or watched[-1:]:
            again = self._repeat(snapshot, None)
            nan = any(output.has_nan() for output in snapshot.call.outputs())
            if bad and (again is None or all(not v.has_nan() if nan else v.finite() for v in again.outputs())):
                return self._unrepeatable(snapshot)
        return trace_nonfinite(self._session.recording, value)

    def _unrepeatable(self, snapshot: Snapshot) -> Finding:
        call = snapshot.call
        digests = [(module, float(digest)) for module, digest in snapshot.trail]
        first = next((m for m, digest in digests if math.isnan(digest) or digest == math.inf), snapshot.module)
        info = self._session.engine.names.family(snapshot.module, None).info(first) or call.module
        assert info is not None
        own = not info.builtin and info.file
        return Finding(
            kind="nonfinite-forward", severity="error", module=info.path, root=info.root, call=call.id, step=call.step,
            file=info.file if own else call.file, line=info.line if own else call.line,
            message=f"{info.path or info.root} was the first module to return a NaN or Inf. Calling the model again "
            "did not repeat it, so the op is not known.",
            hint=f"Run with --record, or with: break {info.root} if step == {call.step}",
        )  # fmt: skip

    def _backward(self, this: Pass, leaves: list[Tensor]) -> Finding:
        session, watched = self._session, self._watched()
        for snapshot in reversed(watched):
            if any(gradient_of(session.recording, output) for output in snapshot.call.outputs()):
                self._repeat(snapshot, this)
        if finding := trace_gradient(session.recording, this):
            return finding
        leaf, subject = self._first_spoilt(leaves)
        severity: Severity = "error"
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            severity, hint = "warning", "Look at the other ranks."
            message = "This rank's own backward was finite: it received the NaN or Inf from another rank."
        elif internals.tensor_hooks(leaf):
            message = f"{subject}, though no op's backward was seen to make one."
            hint = "Look at the tensor hook that was registered on it."
        elif watched:
            message = f"{subject}, but calling the model again did not repeat it."
            hint = "Run with --record to trace every step."
        else:
            message = f"{subject}, though every term of this backward pass was finite."
            hint = "Their sum overflowed, or .grad held it already: look at where the gradients are zeroed."
        return Finding(
            kind="nonfinite-backward", severity=severity, module=None, file=this.file, line=this.line,
            step=session.engine.step, message=message, hint=hint,
        )  # fmt: skip

    def _after_backward(self, parameters: list[Tensor], frame: FrameType | None) -> Finding:
        engine = self._session.engine
        this = next((this for this in reversed(engine.recording.passes) if not this.adhoc), None)
        message = f"{self._first_spoilt(parameters)[1]}, and the optimizer is about to apply it."
        hint = "No backward() made it: look at the code that fills .grad."
        if this is not None:
            message += f" It was finite when the backward() of line {this.line} ended."
            hint = "Look at what scales or clips .grad in between: a division by a norm of 0 does this."
        return Finding(
            kind="nonfinite-backward", severity="error", module=None, step=engine.step, message=message, hint=hint,
            file=frame.f_code.co_filename if frame else None, line=frame.f_lineno if frame else None,
        )  # fmt: skip

    def _first_spoilt(self, leaves: list[Tensor]) -> tuple[Tensor, str]:
        """A leaf whose gradient is not finite, and the words for that."""
        leaf = next(leaf for leaf in leaves if not all_finite(_gradients([leaf])))
        roots = filter(None, (family.root() for family in self._session.engine.recorder.families.values()))
        names = (name for root in roots for name, parameter in root.named_parameters() if parameter is leaf)
        return leaf, f"The gradient of {next(names, f'a tensor of shape {list(leaf.shape)}')} holds a NaN or Inf"


def _gradients(leaves: list[Tensor]) -> list[Tensor]:
    return [leaf.grad for leaf in leaves if leaf.is_leaf and leaf.grad is not None]
