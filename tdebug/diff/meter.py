"""The tensors that enter and leave a pair of calls, each measured once."""

from tdebug.diff.alignment import Match
from tdebug.diff.gaps import Gap, Named, measure, paired, pooled
from tdebug.protocol.views import Phase
from tdebug.recording.gradients import grad_in, grad_out, parameters_read
from tdebug.recording.log import Call, Recording
from tdebug.recording.structure import leaves
from tdebug.recording.values import Value

Reading = tuple[str, Gap]


def _inputs(call: Call) -> Named:
    return [(name, part) for name, part in call.named_arguments() if isinstance(part, Value)]


def _outputs(call: Call) -> Named:
    return [(name, part) for name, part in leaves(call.result, "out") if isinstance(part, Value)]


def _loss(recording: Recording) -> Value | None:
    losses = [
        backward_pass.loss
        for backward_pass in recording.passes
        if backward_pass.loss and not (backward_pass.adhoc or backward_pass.guessed)
    ]
    return losses[-1] if losses else recording.loss


class Meter:
    def __init__(self, a: Recording, b: Recording) -> None:
        self._a, self._b = a, b
        self._gaps: dict[tuple[Value | None, Value | None, bool], Gap] = {}

    def entering(self, match: Match, phase: Phase) -> list[Reading]:
        if match.a is None or match.b is None:
            return []
        if phase == "forward":
            return [
                (f"argument {name}", self._gap(match, a, b))
                for name, a, b in paired(_inputs(match.a), _inputs(match.b))
            ]
        return self._gradients(match, "grad_out", paired(_outputs(match.a), _outputs(match.b)))

    def leaving(self, match: Match, phase: Phase) -> list[Reading]:
        if match.a is None or match.b is None:
            first, second = _loss(self._a), _loss(self._b)
            return [("loss", self._gap(match, first, second))] if first and second and phase == "forward" else []
        if phase == "forward":
            return [(name, self._gap(match, a, b)) for name, a, b in paired(_outputs(match.a), _outputs(match.b))]
        return self._gradients(match, "grad_in", paired(_inputs(match.a), _inputs(match.b)))

    def parameter_gradients(self, match: Match) -> Reading | None:
        if match.a is None or match.b is None or not (match.a.grad_enabled and match.b.grad_enabled):
            return None  # Under reentrant checkpointing, the gradient belongs to a later call.
        ours, theirs = (list(parameters_read(r, call).items()) for r, call in ((self._a, match.a), (self._b, match.b)))
        readings = []
        for name, a, b in paired(ours, theirs, fallback=False):
            # A port may keep a weight transposed, or name another one so; their gradients then say nothing.
            if a.edge and b.edge and a.layout.shape == b.layout.shape and self._same_weight(match, a, b):
                first, second = grad_in(self._a, match.a, a), grad_in(self._b, match.b, b)
                readings += [(f"{name}.grad", self._gap(match, first, second))] if first or second else []
        if not readings:
            return None
        return " and ".join(name for name, _ in readings[:3]) + " ..." * (len(readings) > 3), pooled(
            [gap for _, gap in readings]
        )

    def _same_weight(self, match: Match, a: Value, b: Value) -> bool:
        assert match.a and match.a.module and match.b and match.b.module
        return match.a.module.classes == match.b.module.classes or self._gap(match, a, b).relative < 0.05

    def _gradients(self, match: Match, which: str, tensors: list[tuple[str, Value, Value]]) -> list[Reading]:
        assert match.a is not None and match.b is not None
        share = grad_out if which == "grad_out" else grad_in
        readings: list[Reading] = []
        for name, a, b in tensors:
            if a.edge and b.edge:
                first, second = share(self._a, match.a, a), share(self._b, match.b, b)
                if first or second:
                    readings.append((f"{which} of {name}" if readings else which, self._gap(match, first, second)))
        return readings

    def _gap(self, match: Match, a: Value | None, b: Value | None) -> Gap:
        renamed = match.a is not None and match.b is not None and match.a.path != match.b.path
        key = a, b, bool(renamed and a and b and a.layout.shape != b.layout.shape)
        if key not in self._gaps:
            self._gaps[key] = measure(*key)
        return self._gaps[key]
