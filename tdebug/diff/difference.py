"""Walks two aligned runs in the order of execution, and finds the first call that makes an error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from tdebug.diff.alignment import Match, align
from tdebug.diff.evidence import Evidence, Run
from tdebug.diff.gaps import Gap, arranged
from tdebug.diff.meter import Meter, Reading
from tdebug.diff.verdicts import Inflow, backward_limit, forward_limit, rule
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Comparison, Pair, Phase
from tdebug.recording.log import Recording
from tdebug.recording.values import Value

_WORST_FIRST = ("diverges", "unknown", "inherited", "rounding", "same")
GROSS = 0.05  # A difference this large cannot fade away unless the two are merely arranged differently.


@dataclass(eq=False)
class _Row:
    pair: Pair
    gap: Gap
    moment: int = 0  # When the tensor was made. A parent may go wrong before its children have run.


class Difference:
    def __init__(
        self, a: Recording, b: Recording, renames: Sequence[tuple[str, str]] = (), rtol: float | None = None,
        atol: float | None = None, notes: Sequence[str] = (),
    ) -> None:  # fmt: skip
        self._runs, self._meter = (Run(a), Run(b)), Meter(a, b)
        self._given = None if rtol is None and atol is None else (rtol or 0.0, atol or 0.0)
        self._rows: list[_Row] = []
        self._diverged: list[_Row] = []
        self._evidence: dict[Match, Evidence] = {}
        self._forward_error: dict[Match, float] = {}
        self._clock = 0
        top = align(a, b, renames)
        if not any(match.paired for match in top.children):
            raise Refusal("the two runs have no module call in common; --map OLD=NEW pairs modules by name")
        self._visit(top, "forward")
        no_gradients = _why_no_gradients(a, b)
        if not no_gradients:
            self._visit(top, "backward")
        first = min(self._diverged, key=lambda row: row.moment, default=None)
        notes = [*notes, *filter(None, [no_gradients]), *self._remarks(top, first)]
        self.comparison = Comparison(first.pair if first else None, [row.pair for row in self._rows], notes)

    def tensors(self, index: int) -> list[tuple[str, Value]]:
        """A's tensor, B's and their difference, for one entry of `comparison.calls`: as many of them as exist."""
        if not 0 <= index < len(self._rows):
            raise Refusal(f"there is no pair {index}")
        row = self._rows[index]
        a, b = row.gap.a, row.gap.b
        found = [(f"{side}: {row.pair.tensor}", value) for side, value in (("A", a), ("B", b)) if value]
        if a and b and not (a.missing() or b.missing()) and a.read().numel() == b.read().numel():
            found.append(("B - A", _difference(a, b)))
        return found

    def _visit(self, match: Match, phase: Phase) -> list[Reading]:
        """Judge a match and all inside it, and return what it hands back."""
        if match not in self._evidence:
            self._evidence[match] = Evidence(self._runs, match)
        evidence, inflow = self._evidence[match], Inflow()
        known: set[int] = set()
        rows: list[_Row] = []
        before = len(self._diverged)

        def receive(readings: list[Reading]) -> None:
            for _, gap in readings:
                inflow.add(gap, evidence.rounding)
                known.add(id(gap))

        receive(self._meter.entering(match, phase))
        for child in match.children if phase == "forward" else reversed(match.children):
            if not child.paired:
                self._rows += [self._lone(child)] if phase == "forward" else []
                continue
            assert child.a is not None
            # What a child is handed was made by the ops of this call, so an error in it is not the child's.
            handed = [(name, gap) for name, gap in self._meter.entering(child, phase) if id(gap) not in known]
            judged = [self._judge(match, phase, f"{name} of {child.a.title}", gap, inflow) for name, gap in handed]
            rows += [row for row in judged if row.pair.verdict == "diverges"]
            receive(handed)
            receive(self._visit(child, phase))
        leaving = self._meter.leaving(match, phase)
        results = [self._judge(match, phase, name, gap, inflow) for name, gap in leaving]
        if own := self._meter.parameter_gradients(match) if phase == "backward" else None:
            rows.append(self._judge(match, phase, *own, inflow))
        if phase == "forward":
            self._forward_error[match] = max([inflow.felt, *(gap.felt for _, gap in leaving)])
        if results and not evidence.same_code:
            self._forgive(before, match, results)
        self._list(match, phase, rows + results)
        return leaving

    def _judge(self, match: Match, phase: Phase, name: str, gap: Gap, inflow: Inflow) -> _Row:
        evidence = self._evidence[match]
        given_input = match.a is None and phase == "forward" and name != "loss"
        if given_input and not inflow.typical:
            limit, why = evidence.rounding, ""
        elif phase == "forward":
            limit, why = forward_limit(gap, inflow, evidence)
        else:
            limit, why = backward_limit(gap, inflow, self._forward_error[match], evidence)
        if self._given and match.a is not None:
            rtol, atol = self._given
            if not gap.mismatch and (gap.relative <= rtol or gap.max_abs <= atol):
                limit = max(rtol, gap.relative)
            else:
                limit = max(rtol, limit) if self._diverged else rtol
        ruling = rule(gap, inflow, limit, why, evidence.rounding)
        measured = not gap.mismatch and (gap.exact or ruling.verdict == "diverges")
        pair = self._pair(
            match, phase=phase, tensor=name, verdict=ruling.verdict, note=ruling.note, inherited=inflow.relative,
            tolerance=ruling.tolerance, max_abs=gap.max_abs if measured else None,
            relative=gap.relative if measured else None,
        )  # fmt: skip
        if gap.nonfinite:
            pair.max_abs = pair.relative = math.inf
        if match.a is None and ruling.verdict == "diverges":
            cause = "The two were given different inputs." if given_input else "The two losses differ."
            pair.note = f"{cause} {pair.note}".strip()
        self._clock += 1
        row = _Row(pair, gap, self._clock)
        if ruling.verdict == "diverges":
            self._diverged.append(row)
        return row

    def _forgive(self, since: int, match: Match, results: list[_Row]) -> None:
        """A port may scale before a layer and not after. If its results agree, what differed inside was no fault."""
        left = max(row.gap.relative for row in results)
        if match.a is None or any(row.pair.verdict not in ("same", "rounding") for row in results):
            return
        for row in self._diverged[since:]:
            if row.gap.relative > max(GROSS, 20 * left) and not row.gap.nonfinite:
                self._diverged.remove(row)
                row.pair.verdict = "unknown"
                row.pair.note = (
                    f"The difference is gone by the end of {match.a.title}: the two are arranged differently."
                )

    def _list(self, match: Match, phase: Phase, rows: list[_Row]) -> None:
        """One row for each call: the first tensor that diverges, or else the worst."""
        diverging = [row for row in rows if row.pair.verdict == "diverges"]
        if diverging:
            self._rows.append(min(diverging, key=lambda row: row.moment))
        elif match.a is None:
            return
        elif rows:
            self._rows.append(min(rows, key=lambda row: (_WORST_FIRST.index(row.pair.verdict), -row.gap.relative)))
        elif phase == "forward":
            pair = self._pair(match, verdict="unknown", note="It has not returned a tensor in both runs.")
            self._rows.append(_Row(pair, Gap(None, None)))

    def _lone(self, match: Match) -> _Row:
        a, b = (next(iter(call.outputs()), None) if call else None for call in (match.a, match.b))
        return _Row(self._pair(match, verdict="unpaired", tensor="out"), Gap(a, b))

    def _pair(self, match: Match, **fields: Any) -> Pair:
        call = match.a or match.b
        if call is None or call.module is None:
            return Pair(module="", other="", **fields)
        return Pair(
            module=match.a.path if match.a else None, other=match.b.path if match.b else None,
            type=call.module.classes[0], file=call.file, line=call.line, **fields,
        )  # fmt: skip

    def _remarks(self, top: Match, first: _Row | None) -> list[str]:
        matches, remarks = list(top.walk()), []
        if renamed := sum(m.a.path != m.b.path for m in matches if m.a and m.b):
            remarks.append(f"Paired under other names: {renamed:,} calls. --map OLD=NEW corrects a wrong guess.")
        lone = [sum(m.b is None for m in matches), sum(m.a is None for m in matches)]
        if any(lone):
            remarks.append(f"Calls with no partner, which count as their parents' own: {lone[0]} in A, {lone[1]} in B.")
        for a, b in ((m.a, m.b) for m in matches if m.a and m.b and m.a.parent is None):
            if len(a.outputs()) != len(b.outputs()):
                counts = f"{len(a.outputs())} tensors in A and {len(b.outputs())} in B"
                remarks.append(f"{a.title} returns {counts}. The extra ones were not compared.")
        if blind := sum(not row.gap.exact for row in self._rows):
            remarks.append(
                f"{blind:,} of {len(self._rows):,} pairs could be compared only by their statistics, so a difference "
                "may have been missed. If their tensors were evicted, raise --memory."
            )
        for match in matches if first is None else ():
            if match.a and match.b and (changed := self._evidence[match].changed_constant) and len(remarks) < 8:
                remarks.append(f"{match.a.title} is within the tolerance, but not the same. {changed}")
        return remarks


def _why_no_gradients(a: Recording, b: Recording) -> str:
    passes = [
        [backward_pass for backward_pass in recording.passes if backward_pass.done and not backward_pass.adhoc]
        for recording in (a, b)
    ]
    if lacking := [side for side, found in zip("AB", passes) if not found]:
        return f"Gradients were not compared: there is no finished backward pass in {' or '.join(lacking)}."
    if passes[0][-1].guessed != passes[1][-1].guessed:
        return f"Gradients were not compared: only {'B' if passes[0][-1].guessed else 'A'} has a loss (see --loss)."
    if passes[0][-1].guessed and len(passes[0][-1].seeds) != len(passes[1][-1].seeds):
        return "Gradients were not compared: backward started from other outputs on each side (see --loss)."
    return ""


def _difference(a: Value, b: Value) -> Value:
    exact = {a.layout.dtype, b.layout.dtype} & {"float64", "int64", "int32"}
    is_complex = "complex" in a.layout.dtype + b.layout.dtype
    dtype = torch.complex128 if is_complex else torch.float64 if exact else torch.float32

    def subtract() -> Tensor:
        first = a.read().cpu()
        second = arranged(b.read().cpu(), first.shape)
        return (second.to(dtype) - first.to(dtype)).contiguous()

    shape = tuple(a.read().shape)
    value = Value(
        replace(
            a.layout, shape=shape, dtype=str(dtype).removeprefix("torch."), itemsize=dtype.itemsize, device="cpu",
            stride=torch.empty(shape, device="meta").stride(), offset=0, requires_grad=False, kind="",
        )
    )  # fmt: skip
    value.source = subtract
    return value
