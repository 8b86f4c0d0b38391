"""The tensors that enter and leave a pair of calls, and how they deviate."""

from collections.abc import Callable

from tdebug.diff.alignment import Match
from tdebug.diff.deviation import Deviation, NamedValues, combined, measure, pair_tensors
from tdebug.protocol.views import Phase
from tdebug.recording.gradients import grad_in, grad_out, parameters_read
from tdebug.recording.log import Call, Recording
from tdebug.recording.structure import leaves
from tdebug.recording.values import Value

NamedDeviation = tuple[str, Deviation]


def _inputs(call: Call) -> NamedValues:
    return [(name, part) for name, part in call.named_arguments() if isinstance(part, Value)]


def _outputs(call: Call) -> NamedValues:
    return [(name, part) for name, part in leaves(call.result, "out") if isinstance(part, Value)]


def _loss(recording: Recording) -> Value | None:
    losses = [each.loss for each in recording.passes if each.loss and not (each.adhoc or each.guessed)]
    return losses[-1] if losses else recording.loss


class CallTensors:
    """Each pair of tensors is measured once, and gives the same Deviation object wherever it is met."""

    def __init__(self, a: Recording, b: Recording) -> None:
        self._a, self._b = a, b
        self._measured: dict[tuple[Value | None, Value | None, bool], Deviation] = {}

    def entering(self, match: Match, phase: Phase) -> list[NamedDeviation]:
        if match.a is None or match.b is None:
            return []
        if phase == "backward":
            return self._gradients(match, grad_out, _outputs)
        arguments = pair_tensors(_inputs(match.a), _inputs(match.b))
        return [(f"argument {name}", self._measure(match, a, b)) for name, a, b in arguments]

    def leaving(self, match: Match, phase: Phase) -> list[NamedDeviation]:
        if match.a is None or match.b is None:
            first, second = _loss(self._a), _loss(self._b)
            return [("loss", self._measure(match, first, second))] if first and second and phase == "forward" else []
        if phase == "backward":
            return self._gradients(match, grad_in, _inputs)
        return [(name, self._measure(match, a, b)) for name, a, b in pair_tensors(_outputs(match.a), _outputs(match.b))]

    def parameter_gradients(self, match: Match) -> NamedDeviation | None:
        """Taken together, because the gradient of a bias before a norm is all rounding, and small beside the others."""
        if match.a is None or match.b is None or not (match.a.grad_enabled and match.b.grad_enabled):
            return None  # Under reentrant checkpointing, the gradient belongs to a later call.
        ours, theirs = parameters_read(self._a, match.a), parameters_read(self._b, match.b)
        found = {}
        for name, a, b in pair_tensors(list(ours.items()), list(theirs.items()), fallback=False):
            if a.edge and b.edge and self._same_weight(match, a, b):
                first, second = grad_in(self._a, match.a, a), grad_in(self._b, match.b, b)
                if first or second:
                    found[f"{name}.grad"] = self._measure(match, first, second)
        if not found:
            return None
        names = " and ".join(list(found)[:3]) + (" ..." if len(found) > 3 else "")
        return names, combined(list(found.values()))

    def _same_weight(self, match: Match, a: Value, b: Value) -> bool:
        """A port may keep a weight transposed, or use its name for another. Their gradients then say nothing."""
        assert match.a and match.a.module and match.b and match.b.module
        if a.layout.shape != b.layout.shape:
            return False
        return match.a.module.classes == match.b.module.classes or self._measure(match, a, b).relative < 0.05

    def _gradients(
        self,
        match: Match,
        gradient: Callable[[Recording, Call, Value], Value | None],
        tensors: Callable[[Call], NamedValues],
    ) -> list[NamedDeviation]:
        assert match.a is not None and match.b is not None
        label = "grad_out" if gradient is grad_out else "grad_in"
        found: list[NamedDeviation] = []
        for name, a, b in pair_tensors(tensors(match.a), tensors(match.b)):
            if a.edge and b.edge:
                first, second = gradient(self._a, match.a, a), gradient(self._b, match.b, b)
                if first or second:
                    found.append((f"{label} of {name}" if found else label, self._measure(match, first, second)))
        return found

    def _measure(self, match: Match, a: Value | None, b: Value | None) -> Deviation:
        renamed = match.a is not None and match.b is not None and match.a.path != match.b.path
        key = a, b, bool(renamed and a and b and a.layout.shape != b.layout.shape)
        if key not in self._measured:
            self._measured[key] = measure(*key)
        return self._measured[key]
