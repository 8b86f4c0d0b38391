"""Compares the weights of two models."""

from collections.abc import Collection

from msgspec.structs import replace

from tdebug.diff.alignment import Match
from tdebug.diff.deviation import Deviation, measure
from tdebug.diff.precision import FLOAT16_SMALLEST, FLOAT32, lowest_precision
from tdebug.diff.relations import Explanation, WeightIndex, explain, same_elements
from tdebug.diff.side import Side
from tdebug.diff.weight_pairs import Partner, first_use_order, pair_by_calls
from tdebug.protocol.comparison import WeightDifference
from tdebug.recording.values import Value, loose_value

_NOT_TRANSPOSED = Explanation("transpose", "lacks a transpose: it equals A's, but A keeps it in the opposite layout")


class WeightComparison:
    def __init__(self, a: Side, b: Side, top: Match, shared: Collection[str], receiver: str | None) -> None:
        """`shared` names the weights that the side `receiver` took from the other. They need no comparing."""
        self._a, self._index = a, WeightIndex(a.weights)
        self.differences: dict[str, WeightDifference] = {}  # By A's name, in the order of first use.
        self.deviations: dict[str, Deviation] = {}  # Likewise.
        self.equal = 0
        shapes = [{name: value.layout.shape for name, value in side.weights.items()} for side in (a, b)]
        partners = pair_by_calls(top.call_pairs(), (a.recording, b.recording), (shapes[0], shapes[1]))
        names_in_b = {partner.name: name for name, partner in partners.items()}
        if receiver == "A":
            shared = {names_in_b[name] for name in shared if name in names_in_b}
        self.not_compared = [name for name in b.weights if name in b.parameter_names and name not in partners]
        for name in first_use_order(a.recording, names_in_b):
            other = names_in_b[name]
            if other in shared:
                continue
            if a.weights[name].missing() or b.weights[other].missing():
                self.not_compared.append(other)
            else:
                self._add(partners[other], other, b.weights[other])

    def _add(self, partner: Partner, other: str, b: Value) -> None:
        a = self._a.weights[partner.name]
        expected = loose_value(a.read().T) if partner.transposed else a
        deviation = None if same_elements(expected.read(), b.read()) else measure(expected, b)
        if deviation is None or self.is_rounding(deviation, partner.name):
            self.equal += 1
            return
        if partner.transposed and same_elements(a.read(), b.read()):
            relation, text = _NOT_TRANSPOSED
        elif partner.transposed and same_elements(a.read().reshape(b.layout.shape), b.read()):
            relation, text = self.explain(measure(a, b))
        else:
            relation, text = self.explain(deviation)
        self.deviations[partner.name] = deviation
        self.differences[partner.name] = WeightDifference(
            name=partner.name,
            other=other,
            relation=relation,
            note=f"B's {other} {text}.",
            relative=None if deviation.mismatch else deviation.relative,
        )

    def is_rounding(self, deviation: Deviation, name: str) -> bool:
        assert deviation.a is not None and deviation.b is not None
        a, b = deviation.a.layout, deviation.b.layout
        if deviation.mismatch or not (a.floating and b.floating):
            return deviation.relative == 0
        epsilon = lowest_precision([a.dtype, b.dtype]).epsilon
        if name not in self._a.parameter_names:  # Each side may compute a buffer in its own way.
            epsilon = max(epsilon, FLOAT32.allowance)
        return deviation.relative <= epsilon or (a.dtype != b.dtype and deviation.max_abs <= FLOAT16_SMALLEST)

    def explain(self, deviation: Deviation) -> Explanation:
        a, b = deviation.a, deviation.b
        assert a is not None and b is not None
        if not (a.missing() or b.missing()) and (found := explain(a.read().cpu(), b.read().cpu(), self._index)):
            return found
        if a.layout.shape != b.layout.shape:
            return Explanation("shape", f"has the shape {list(b.layout.shape)}, and A's has {list(a.layout.shape)}")
        if deviation.nonfinite:
            return Explanation("values", "differs from A's in its NaN or Inf elements")
        return Explanation("values", f"differs from A's by {deviation.relative:.2g} (relative)")

    def listed(self, harmless: Collection[str]) -> list[WeightDifference]:
        return [replace(difference, harmless=name in harmless) for name, difference in self.differences.items()]
