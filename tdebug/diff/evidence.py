"""How the own work of two paired calls differs: their ops, constants, weights, modes and dtypes."""

import math
from functools import cached_property

from tdebug.diff.alignment import Match
from tdebug.diff.deviation import measure
from tdebug.diff.own_work import OwnWork, float_arguments
from tdebug.diff.precision import TF32, lowest_precision
from tdebug.diff.side import Side
from tdebug.diff.weights import WeightComparison
from tdebug.protocol.comparison import WeightDifference
from tdebug.recording.log import Call
from tdebug.recording.values import Value

_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
_THRESHOLDS = {
    *_COMPARISONS,
    *(f"__{name}__" for name in _COMPARISONS),
    *("argmax", "argmin", "argsort", "topk", "sort", "bucketize", "multinomial", "bernoulli"),
    *("sign", "round", "floor", "ceil", "trunc", "long", "int", "bool", "remainder", "fmod"),
}
_PRODUCTS = {"linear", "matmul", "addmm", "einsum"}
_SUMS = {"add", "add_", "sub", "sub_", "__rsub__", "__iadd__", "__isub__", "sum", "mean"} | _PRODUCTS
_UNNUMBERED_NODES = ("CopySlices", "CopyBackwards", "AccumulateGrad")  # The names of torch's others end in a digit.
# These are parts of names.
_GRADIENT_THRESHOLDS = ("relu", "max", "min", "abs", "clamp", "clip", "hard", "threshold", "l1_loss")
_RANDOM = ("rand", "dropout", "bernoulli", "normal", "uniform", "multinomial")
_INFINITE_AT_ZERO = ("div", "log", "rsqrt", "reciprocal")


class Evidence:
    def __init__(self, sides: tuple[Side, Side], match: Match, weights: WeightComparison) -> None:
        children = [(child.a, child.b) for child in match.children if child.a and child.b]
        a = self.a = OwnWork(sides[0], match.a, {call.id for call, _ in children})
        b = self.b = OwnWork(sides[1], match.b, {call.id for _, call in children})
        self._weights = weights
        names = [[op.name for op in work.computations] for work in (a, b)]
        self.same_ops, self._op_names = names[0] == names[1], {*names[0], *names[1]}
        self.same_formats = a.formats == b.formats  # The same dtypes on the same kinds of device.
        self.precision = lowest_precision(dtype for dtype, _ in a.formats | b.formats)
        self.uses_tf32 = a.may_use_tf32() or b.may_use_tf32()
        if self.uses_tf32:
            self.precision = max(self.precision, TF32)
        self.after_tf32 = False  # Set if a call that came earlier, or is inside this one, may use TF32.

    @property
    def same_rounding(self) -> bool:
        """Whether the same code would give the same bits."""
        return self.same_formats and not (self.uses_tf32 or self.after_tf32)

    @cached_property
    def same_code(self) -> bool:
        """Whether both ran the same ops with the same constants, so that only their numbers can differ."""
        if (self.a.has_unrecorded_ops or self.b.has_unrecorded_ops) and not self.same_class:
            return False
        return self.same_ops and not self.changed_constant

    @property
    def same_class(self) -> bool:
        return self.a.class_name == self.b.class_name

    @cached_property
    def same_gradient_code(self) -> bool:
        """Whether backward is torch's own on both sides, and the same."""
        for work in (self.a, self.b):
            if any(not name[-1].isdecimal() and name not in _UNNUMBERED_NODES for name in work.nodes):
                return False
            if any(value.hooked for value in work.values):
                return False
        return self.same_code and (self.a.nodes == self.b.nodes or (not self.same_formats and self._same_edges()))

    def _same_edges(self) -> bool:
        """Another dtype or device may pick other kernels, but the same ops must pass a gradient on."""
        a, b = ([[v.edge is not None for v in op.outputs()] for op in w.computations] for w in (self.a, self.b))
        return a == b

    @property
    def is_builtin_layer(self) -> bool:
        """One of torch's own layers has no fault, however much it amplifies an error."""
        module = self.a.call.module if self.a.call else None
        return self.same_code and module is not None and module.builtin and not self.a.has_unrecorded_ops

    @property
    def has_threshold(self) -> bool:
        """Whether a tiny change of an input may change the output a lot."""
        return not self._op_names.isdisjoint(_THRESHOLDS)

    @property
    def has_gradient_threshold(self) -> bool:
        """Whether a tiny change of an input may change the gradient a lot."""
        names = (name for name in self._op_names if "softm" not in name)
        return self.has_threshold or any(part in name for name in names for part in _GRADIENT_THRESHOLDS)

    def _has_op(self, *parts: str) -> bool:
        return any(part in name for name in self._op_names for part in parts)

    @cached_property
    def differing_weights(self) -> list[WeightDifference]:
        found = self._weights.differences
        return [found[name] for name in dict.fromkeys(self.a.weight_names()) if name in found] if found else []

    @cached_property
    def changed_constant(self) -> str:
        a, b = self.a, self.b
        if not self.same_ops:
            return ""
        if self.same_class and a.settings != b.settings:
            return f"It is {a.class_name}({a.settings}) in A and {b.class_name}({b.settings}) in B."
        for first, second in zip(a.computations, b.computations):
            ours, theirs = _constants(first), _constants(second)
            if len(ours) == len(theirs) and not all(map(_same_constant, ours, theirs)):
                given = [", ".join(map(repr, constants)) for constants in (ours, theirs)]
                return f"Its {first.name} is given {given[0]} in A and {given[1]} in B."
        return ""

    @property
    def changed_mode(self) -> str:
        a, b = self.a.call, self.b.call
        if a and b and a.training != b.training:
            return f"It is in training mode only in {'A' if a.training else 'B'}."
        return ""

    @cached_property
    def certain_cause(self) -> str:
        """A reason that the two must differ by more than rounding. It reads tensors, so ask only if they do differ."""
        mode = self.changed_mode if self._has_op(*_RANDOM, "batch_norm") else ""
        return self._overflow() or self.changed_constant or mode or self._changed_weight()

    def _overflow(self) -> str:
        in_a, in_b = self.a.first_overflow(), self.b.first_overflow()
        op = in_a or in_b
        if op is None or (in_a and in_b):
            return ""
        value = next(value for value in op.outputs() if not value.finite())
        what = f"overflows {value.layout.dtype}"
        if value.has_nan():
            what = "makes a NaN"
        elif any(part in op.name for part in _INFINITE_AT_ZERO):
            what = "makes an Inf"
        return f"In {'A' if in_a else 'B'}, {op.name} at line {op.line} {what}."

    def _changed_weight(self) -> str:
        if not (self.a.call and self.b.call and self.same_class and self.same_ops):
            return ""
        ours, theirs = self.a.call.state or {}, self.b.call.state or {}
        if self.is_builtin_layer and (one_sided := sorted(ours.keys() ^ theirs.keys())):
            return f"Only {'A' if one_sided[0] in ours else 'B'} has a {one_sided[0]}."
        if self.differing_weights:
            return self.differing_weights[0].note
        for name in (name for name in ours if name in theirs):  # It is tied on one side, or changed during the run.
            deviation = measure(ours[name], theirs[name])
            if not self._weights.is_rounding(deviation, ours[name].name):
                return f"B's {theirs[name].name} {self._weights.explain(deviation).text}."
        return ""

    def hint(self) -> str:
        """What to look at, when there is no certain cause."""
        weights = [difference.note for difference in self.differing_weights[:1]]
        return " ".join(filter(None, [*weights, self._code_hint()]))

    def _code_hint(self) -> str:
        if not self.same_ops:
            ops = [_listed([op.name for op in work.computations]) for work in (self.a, self.b)]
            return f"Its own ops are {ops[0]} in A and {ops[1]} in B."
        if self.changed_mode:
            return self.changed_mode
        if self._has_op(*_RANDOM) and self.a.call and self.a.call.training:
            return "It draws random numbers, which may be what differs."
        return self._worst_op()

    def _worst_op(self) -> str:
        """Of the same ops, the one whose error is largest beside that of its inputs."""
        growths = []
        for first, second in zip(self.a.computations, self.b.computations):
            given = max((measure(x, y).relative for x, y in zip(first.inputs(), second.inputs())), default=0.0)
            made = max((measure(x, y).relative for x, y in zip(first.outputs(), second.outputs())), default=0.0)
            if made > given:
                growths.append((made / (given + self.precision.epsilon), second))
        if not growths or len(self.a.computations) < 2:
            return ""
        _, op = max(growths, key=lambda growth: growth[0])
        return f"The error grows most in its {op.name}, at line {op.line} in B."

    def gradient_hint(self) -> str:
        nodes = [_listed(work.nodes[::-1]) for work in (self.a, self.b)]
        if self.a.nodes == self.b.nodes:
            return f"Its backward runs {nodes[0]} in both."
        return f"Its backward runs {nodes[0]} in A and {nodes[1]} in B."

    def cancellation(self, value: Value, rms: float) -> float:
        """How many times larger than this sum its terms were. Their errors grow by that factor, relative to the sum."""
        producer = self.a.recording.get(value.producer)
        if producer is None or producer.name not in _SUMS or not rms:
            return 1.0
        terms = [(term.summary(), term.layout.numel) for term in producer.inputs() if term.layout.floating]
        sizes = [(stats.norm or 0.0) / math.sqrt(count) for stats, count in terms if stats and count]
        if producer.name in _PRODUCTS:
            return max(1.0, math.prod(sorted(sizes)[-2:]) / rms)
        return max(1.0, max(sizes, default=0.0) / rms)


def _constants(op: Call) -> list[float | str]:
    """Not the huge ones that stand for infinity, nor integers, which are mostly axes and sizes."""
    variant = [(op.kwargs or {}).get("approximate", "none")] if op.name == "gelu" else []
    return [number for number in float_arguments(op) if 0 < abs(number) < 1e4] + variant


def _same_constant(a: float | str, b: float | str) -> bool:
    return math.isclose(a, b, rel_tol=1e-6) if isinstance(a, float) and isinstance(b, float) else a == b


def _listed(names: list[str]) -> str:
    return ", ".join([*names[:8], "..."] if len(names) > 8 else names) or "none"
