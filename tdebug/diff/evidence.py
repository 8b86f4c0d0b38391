"""What two paired calls did themselves, apart from their paired children, and how that differs."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from tdebug.diff.alignment import Match
from tdebug.diff.gaps import measure
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

# The relative spacing of a dtype's numbers, and the error that one call may make by rounding in it.
PRECISIONS = {
    "float64": (2.0**-52, 1e-11), "complex128": (2.0**-52, 1e-11), "float32": (2.0**-23, 2e-5),
    "complex64": (2.0**-23, 2e-5), "float16": (2.0**-10, 1e-2), "complex32": (2.0**-10, 1e-2),
    "bfloat16": (2.0**-7, 5e-2),
}  # fmt: skip
_FLOAT8 = 2.0**-2, 0.25
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous", "cpu", "cuda"}
_JUMPS = {
    "argmax", "argmin", "argsort", "topk", "sort", "sign", "round", "floor", "ceil", "trunc", "long", "int", "bool",
    "gt", "ge", "lt", "le", "eq", "ne", "__gt__", "__ge__", "__lt__", "__le__", "__eq__", "__ne__", "multinomial",
    "bernoulli", "bucketize", "remainder", "fmod",
}  # fmt: skip
_KINKS = ("relu", "max", "min", "abs", "clamp", "clip", "hard", "threshold", "l1_loss")
_PRODUCTS = {"linear", "matmul", "addmm", "einsum"}
_SUMS = {"add", "add_", "sub", "sub_", "__rsub__", "__iadd__", "__isub__", "sum", "mean"} | _PRODUCTS
_DRAWS = ("rand", "dropout", "bernoulli", "normal", "uniform", "multinomial")
_TORCHS_NODES = ("CopySlices", "CopyBackwards", "AccumulateGrad")


class Run:
    """A recording, with the names of its autograd nodes by the call that made them."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.nodes: defaultdict[int | None, list[str]] = defaultdict(list)
        for node in recording.nodes.values():
            self.nodes[node.call].append(node.name)


class Work:
    """One side of a match. What its unpaired children did counts as its own."""

    def __init__(self, run: Run, call: Call | None, paired: set[int]) -> None:
        self.recording, self.call = run.recording, call
        inside = list(self._within((call.children or []) if call else run.recording.top_level, paired))
        self.calls = [call, *inside] if call else inside
        self.ops = [op for op in inside if op.kind == "op"]
        self.steps = [op for op in self.ops if op.name not in _CASTS]
        self.nodes = [name for each in self.calls for name in run.nodes.get(each.id, ()) if name != "ToCopyBackward0"]
        touched = [*self.calls, *(run.recording.calls[child] for child in paired)]
        self.values = [value for each in touched for value in (*each.inputs(), *each.outputs())]
        self.sealed = any(each.opaque and each.kind == "module" and each.leaf for each in self.calls)

    def _within(self, numbers: list[int], paired: set[int]) -> Iterator[Call]:
        for call in (self.recording.calls[number] for number in numbers if number not in paired):
            if call.kind != "aten" and call.repeat is None:
                yield call
                yield from self._within(call.children or [], paired)

    @property
    def kind(self) -> str:
        return self.call.module.classes[0] if self.call and self.call.module else ""

    @property
    def settings(self) -> str:
        settings = self.call.module.settings if self.call and self.call.module else ""
        return settings.replace("inplace=True", "").replace("inplace=False", "").strip(", ")

    def overflow(self) -> Call | None:
        """The first op to make a NaN or Inf out of finite numbers."""
        for op in self.ops:
            asked = not all(map(math.isfinite, _floats(op)))
            if not asked and not all(v.finite() for v in op.outputs()) and all(v.finite() for v in op.inputs()):
                return op
        return None


def _floats(op: Call) -> list[float]:
    return [part for part in (*op.args, *(op.kwargs or {}).values()) if type(part) is float]


def _constants(op: Call) -> list[float | str]:
    """Not the huge ones that stand for infinity, nor integers, which are mostly axes and sizes."""
    variant = [(op.kwargs or {}).get("approximate", "none")] if op.name == "gelu" else []
    return [number for number in _floats(op) if 0 < abs(number) < 1e4] + variant


def _same_constant(a: float | str, b: float | str) -> bool:
    return math.isclose(a, b, rel_tol=1e-6) if isinstance(a, float) and isinstance(b, float) else a == b


class Evidence:
    def __init__(self, runs: tuple[Run, Run], match: Match) -> None:
        children = [(child.a, child.b) for child in match.children if child.a and child.b]
        self.a = Work(runs[0], match.a, {a.id for a, _ in children})
        self.b = Work(runs[1], match.b, {b.id for _, b in children})
        names = [[op.name for op in work.steps] for work in (self.a, self.b)]
        self.same_ops = names[0] == names[1]
        self._names = {*names[0], *names[1]}
        kinds = [{(v.layout.dtype, v.layout.device.partition(":")[0]) for v in w.values} for w in (self.a, self.b)]
        self.same_arithmetic = kinds[0] == kinds[1]
        dtypes = {dtype for dtype, _ in kinds[0] | kinds[1] if "float" in dtype or "complex" in dtype}
        if not self.same_arithmetic and ("float32", "cuda") in kinds[0] | kinds[1]:
            dtypes.add("float16")  # A GPU may multiply in TF32, which has as few digits.
        self.epsilon, self.rounding = max((PRECISIONS.get(d, _FLOAT8) for d in dtypes), default=PRECISIONS["float32"])

    @cached_property
    def same_code(self) -> bool:
        """Whether both ran the same ops with the same constants, so that only their numbers can differ."""
        sealed = self.a.sealed or self.b.sealed
        return self.same_ops and not (sealed and self.a.kind != self.b.kind) and not self.changed_constant

    @cached_property
    def same_gradient_code(self) -> bool:
        """Whether backward is torch's own on both sides, and the same."""
        for work in (self.a, self.b):
            if any(not name[-1].isdecimal() and name not in _TORCHS_NODES for name in work.nodes):
                return False
            if any(value.hooked for value in work.values):
                return False
        return self.same_code and (self.a.nodes == self.b.nodes or not self.same_arithmetic and self._same_links())

    def _same_links(self) -> bool:
        """Another dtype or device may pick other kernels, but the same ops must pass a gradient on."""
        links = [[[v.edge is not None for v in op.outputs()] for op in work.steps] for work in (self.a, self.b)]
        return links[0] == links[1]

    @property
    def single_kernel(self) -> bool:
        """One op of torch's, which has no fault of its own however much it amplifies."""
        module = self.a.call.module if self.a.call else None
        return self.same_code and module is not None and module.builtin and not self.a.sealed

    @property
    def jumps(self) -> bool:
        """Whether the least change of an input may change the output a lot."""
        return not self._names.isdisjoint(_JUMPS)

    @property
    def kinks(self) -> bool:
        """The same for the gradient."""
        return self.jumps or any(kink in name and "softm" not in name for name in self._names for kink in _KINKS)

    @cached_property
    def changed_constant(self) -> str:
        if not self.same_ops:
            return ""
        a, b = self.a, self.b
        if a.kind == b.kind and a.settings != b.settings:
            return f"It is {a.kind}({a.settings}) in A and {b.kind}({b.settings}) in B."
        for first, second in zip(a.steps, b.steps):
            ours, theirs = _constants(first), _constants(second)
            if len(ours) == len(theirs) and not all(map(_same_constant, ours, theirs)):
                given = [", ".join(map(repr, constants)) for constants in (ours, theirs)]
                return f"Its {first.name} is given {given[0]} in A and {given[1]} in B."
        return ""

    @cached_property
    def cause(self) -> str:
        """A sure reason for the two to differ by more than rounding. It reads tensors, so ask only if they do."""
        overflows = self.a.overflow(), self.b.overflow()
        if (overflows[0] is None) != (overflows[1] is None):
            op = overflows[0] or overflows[1]
            assert op is not None
            value = next(value for value in op.outputs() if not value.finite())
            at_a_pole = any(name in op.name for name in ("div", "log", "rsqrt", "reciprocal"))
            what = (
                "makes a NaN" if value.has_nan() else "makes an Inf" if at_a_pole else f"overflows {value.layout.dtype}"
            )
            return f"In {'A' if overflows[0] else 'B'}, {op.name} at line {op.line} {what}."
        modal = any(word in name for name in self._names for word in (*_DRAWS, "batch_norm"))
        return self.changed_constant or (self.changed_mode if modal else "") or self._changed_weight()

    @property
    def changed_mode(self) -> str:
        a, b = self.a.call, self.b.call
        differs = a and b and a.training != b.training
        return f"It is in training mode only in {'A' if a and a.training else 'B'}." if differs else ""

    def _changed_weight(self) -> str:
        if not (self.a.call and self.b.call and self.a.kind == self.b.kind and self.same_ops):
            return ""
        ours, theirs = self.a.call.state or {}, self.b.call.state or {}
        for name in ours.keys() ^ theirs.keys() if self.single_kernel else ():
            return f"Only {'A' if name in ours else 'B'} has a {name}."
        for name in (name for name in ours if name in theirs):
            gap = measure(ours[name], theirs[name])
            if gap.relative > self.epsilon and gap.max_abs > 2.0**-24 * (not self.same_arithmetic):
                return f"Its {name} differs: {gap.mismatch or f'by {gap.relative:.2g}'}."
        return ""

    def hint(self) -> str:
        """What to look at, when there is no sure cause."""
        a, b = self.a, self.b
        if not self.same_ops:
            ops = [_listed([op.name for op in work.steps]) for work in (a, b)]
            return f"Its own ops are {ops[0]} in A and {ops[1]} in B."
        if self.changed_mode:
            return self.changed_mode
        if any(draw in name for name in self._names for draw in _DRAWS) and a.call and a.call.training:
            return "It draws random numbers, which may be what differs."
        return self._worst_step()

    def _worst_step(self) -> str:
        """Of the same ops, the one whose result is furthest off for what it was given."""
        growths = []
        for first, second in zip(self.a.steps, self.b.steps):
            given = max((measure(x, y).relative for x, y in zip(first.inputs(), second.inputs())), default=0.0)
            made = max((measure(x, y).relative for x, y in zip(first.outputs(), second.outputs())), default=0.0)
            if made > given:
                growths.append((made / (given + self.epsilon), second.name, second.line))
        _, name, line = max(growths, key=lambda growth: growth[0], default=(0, "", None))
        return f"The error grows most in its {name}, at line {line} in B." if len(self.a.steps) > 1 and name else ""

    def gradient_hint(self) -> str:
        nodes = [_listed(work.nodes[::-1]) for work in (self.a, self.b)]
        if self.a.nodes == self.b.nodes:
            return f"Its backward runs {nodes[0]} in both."
        return f"Its backward runs {nodes[0]} in A and {nodes[1]} in B."

    def cancellation(self, value: Value, typical: float) -> float:
        """How much larger than this sum its terms were. Their errors are that much larger beside it."""
        maker = self.a.recording.get(value.producer)
        if maker is None or maker.name not in _SUMS or not typical:
            return 1.0
        terms = [(term.summary(), term.layout.numel) for term in maker.inputs() if term.layout.floating]
        sizes = [(stats.norm or 0.0) / math.sqrt(count) for stats, count in terms if stats and count]
        if maker.name in _PRODUCTS:
            return max(1.0, math.prod(sorted(sizes)[-2:]) / typical)
        return max(1.0, max(sizes, default=0.0) / typical)


def _listed(names: list[str]) -> str:
    return (", ".join(names[:8]) + ", ..." * (len(names) > 8)) or "none"
