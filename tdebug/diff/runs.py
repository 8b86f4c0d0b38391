"""Walks two aligned runs in the order of execution, and finds the first call that makes an error."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tdebug.diff.alignment import Match, align
from tdebug.diff.call_tensors import CallTensors, NamedDeviation
from tdebug.diff.deviation import Deviation
from tdebug.diff.difference import Difference
from tdebug.diff.evidence import Evidence
from tdebug.diff.side import Side
from tdebug.diff.tolerances import InheritedError, Limit, UserTolerance, backward_limit, forward_limit, verdict_on
from tdebug.diff.weights import WeightComparison
from tdebug.protocol.comparison import Comparison, Pair, WeightDifference, WeightReport
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Phase
from tdebug.recording.log import Recording

_WORST_FIRST = ("diverges", "unknown", "inherited", "rounding", "same")
LARGE_ERROR = 0.05  # An error this large can vanish only if the two models are arranged differently.
CONSTANT_NOTE_LIMIT = 4


def compare_runs(
    a: Side,
    b: Side,
    renames: Sequence[tuple[str, str]] = (),
    tolerance: UserTolerance | None = None,
    sharing: WeightReport | None = None,
    notes: Sequence[str] = (),
) -> Difference:
    """`sharing` says which weights one side was given. The result's report adds how the others compare."""
    top, sharing = align(a.recording, b.recording, renames), sharing or WeightReport()
    if not any(match.paired for match in top.children):
        raise Refusal("the two runs have no module call in common; --map OLD=NEW pairs modules by name")
    weights = WeightComparison(a, b, top, set(sharing.shared), sharing.receiver)
    walk = _Walk((a, b), weights, tolerance)
    walk.visit(top, "forward")
    if no_gradients := _why_no_gradients(a.recording, b.recording):
        notes = [*notes, no_gradients]
    else:
        walk.visit(top, "backward")
    if not walk.diverging:
        walk.judge_weights()
    first = min(walk.diverging, key=lambda row: row.time).pair if walk.diverging else None
    notes = [*notes, *_notes_on_pairing(top), *walk.notes()]
    differences = weights.listed(walk.harmless_weights())
    report = replace(sharing, equal=weights.equal, not_compared=weights.not_compared, differences=differences)
    comparison = Comparison(first, [row.pair for row in walk.rows], notes, report)
    return Difference(comparison, [(row.deviation.a, row.deviation.b) for row in walk.rows])


@dataclass(eq=False)
class _Row:
    match: Match
    pair: Pair
    deviation: Deviation
    time: int = 0  # When the tensor was made. A parent may go wrong before its children have run.
    can_vanish: bool = True  # Whether an enclosing call can make up for its error.


class _Walk:
    def __init__(self, sides: tuple[Side, Side], weights: WeightComparison, tolerance: UserTolerance | None) -> None:
        self._sides, self._weights, self._tolerance = sides, weights, tolerance
        self._tensors = CallTensors(sides[0].recording, sides[1].recording)
        self._evidence: dict[Match, Evidence] = {}
        self._forward_error: dict[Match, float] = {}
        self._rearranged: set[Match] = set()  # Calls with a large error that was gone by the end of an enclosing one.
        self._clock = itertools.count()
        self._met_tf32 = False
        self.rows: list[_Row] = []  # One for each call and phase.
        self.diverging: list[_Row] = []  # One for each tensor that diverges.

    def visit(self, match: Match, phase: Phase) -> list[NamedDeviation]:
        """Judge a match and all inside it. Returns the tensors that leave it."""
        if match not in self._evidence:
            self._evidence[match] = Evidence(self._sides, match, self._weights)
        evidence, inherited = self._evidence[match], InheritedError()
        self._met_tf32 |= evidence.uses_tf32
        received: set[int] = set()
        rows: list[_Row] = []
        first_inside = len(self.diverging)

        def receive(tensors: list[NamedDeviation]) -> None:
            for _, deviation in tensors:
                inherited.add(deviation, evidence.precision.allowance)
                received.add(id(deviation))

        receive(self._tensors.entering(match, phase))
        for child in match.children if phase == "forward" else reversed(match.children):
            if child.a and child.b:
                # The ops of this call made what a child is given, so an error in that is not the child's.
                given = [
                    (name, each) for name, each in self._tensors.entering(child, phase) if id(each) not in received
                ]
                judged = [self._judge(match, phase, f"{n} of {child.a.title}", each, inherited) for n, each in given]
                rows += [row for row in judged if row.pair.verdict == "diverges"]
                receive(given)
                receive(self.visit(child, phase))
            elif phase == "forward":
                self.rows.append(_unpaired_row(child))
        leaving = self._tensors.leaving(match, phase)
        results = [self._judge(match, phase, name, deviation, inherited) for name, deviation in leaving]
        if phase == "forward":
            errors = [deviation.centred_relative for _, deviation in leaving]
            self._forward_error[match] = max([inherited.centred_relative, *errors])
        elif gradients := self._tensors.parameter_gradients(match):
            rows.append(self._judge(match, phase, *gradients, inherited))
            # No later tensor depends on them, so they are wrong unless the weights themselves are arranged differently.
            rows[-1].can_vanish = bool(evidence.differing_weights) or self._forward_error[match] > LARGE_ERROR
        if results and not evidence.same_code:
            self._clear_vanished_errors(match, results, self.diverging[first_inside:])
        self._add_row(match, phase, rows + results)
        return leaving

    def _judge(self, match: Match, phase: Phase, name: str, deviation: Deviation, inherited: InheritedError) -> _Row:
        evidence = self._evidence[match]
        evidence.after_tf32 = self._met_tf32
        is_model_input = match.a is None and phase == "forward" and name != "loss"
        if is_model_input and not inherited.rms:
            limit = Limit(evidence.precision.allowance)
        elif phase == "forward":
            limit = forward_limit(deviation, inherited, evidence)
        else:
            limit = backward_limit(deviation, inherited, self._forward_error[match], evidence)
        if self._tolerance and match.a is not None:
            limit = Limit(self._user_limit(self._tolerance, deviation, limit.relative), limit.cause)
        pair = replace(_blank_pair(match), phase=phase, tensor=name)
        pair.inherited, pair.tolerance = inherited.relative, limit.relative
        pair.verdict, pair.note = verdict_on(deviation, inherited, limit, evidence.precision.allowance)
        row = _Row(match, pair, deviation, next(self._clock))
        if deviation.exact or pair.verdict == "diverges" or deviation.nonfinite:
            pair.max_abs, pair.relative = deviation.figures
        if pair.verdict == "diverges":
            self.diverging.append(row)
            if match.a is None:
                cause = "The two were given different inputs." if is_model_input else "The two losses differ."
                pair.note = f"{cause} {pair.note}".strip()
            elif phase == "forward" and evidence.differing_weights:
                pair.relation = evidence.differing_weights[0].relation
        return row

    def _user_limit(self, tolerance: UserTolerance, deviation: Deviation, automatic: float) -> float:
        if tolerance.allows(deviation):
            return max(tolerance.rtol, deviation.relative)
        # After the first divergence, a call that only passes the error on is not another divergence.
        return max(tolerance.rtol, automatic) if self.diverging else tolerance.rtol

    def _clear_vanished_errors(self, match: Match, results: list[_Row], inside: list[_Row]) -> None:
        """A port may scale before a layer and not after. If its results agree, what differed inside was no fault."""
        if match.a is None or any(row.pair.verdict not in ("same", "rounding") for row in results):
            return
        remaining = max(row.deviation.relative for row in results)
        for row in inside:
            is_large = row.deviation.relative > max(LARGE_ERROR, 20 * remaining)
            if row.can_vanish and is_large and not row.deviation.nonfinite:
                self.diverging.remove(row)
                row.pair.verdict = "unknown"
                row.pair.note = (
                    f"The difference is gone by the end of {match.a.title}: the two are arranged differently."
                )
                self._rearranged |= {each for each in match.walk() if self._forward_error.get(each, 0) > LARGE_ERROR}

    def _add_row(self, match: Match, phase: Phase, rows: list[_Row]) -> None:
        """Of a call's tensors, list the first that diverges, or else the worst."""
        if diverging := [row for row in rows if row.pair.verdict == "diverges"]:
            self.rows.append(min(diverging, key=lambda row: row.time))
        elif match.a is None:
            return
        elif rows:
            self.rows.append(min(rows, key=lambda row: (_WORST_FIRST.index(row.pair.verdict), -row.deviation.relative)))
        elif phase == "forward":
            pair = replace(_blank_pair(match), verdict="unknown", note="It has not returned a tensor in both runs.")
            self.rows.append(_Row(match, pair, Deviation(None, None)))

    def harmless_weights(self) -> set[str]:
        """A's names of the differing weights that other code makes up for, as when B multiplies by the transpose."""
        names = set()
        for row in self.rows:
            evidence = self._evidence.get(row.match)
            if evidence is None or row.pair.phase != "forward":
                continue
            agrees = row.pair.verdict in ("same", "rounding") and not evidence.same_code
            if agrees or row.match in self._rearranged:
                names |= {difference.name for difference in evidence.differing_weights}
        return names

    def judge_weights(self) -> None:
        """A wrong weight that no output has shown is a divergence too: BatchNorm's statistics in training, say."""
        harmless, (a, b) = self.harmless_weights(), self._sides
        for name, difference in self._weights.differences.items():
            path, other = name.rpartition(".")[0], difference.other.rpartition(".")[0]
            deviation, class_name = self._weights.deviations[name], a.module_classes.get(path)
            if name in harmless or class_name is None or class_name != b.module_classes.get(other):
                continue
            is_counter = not a.weights[name].layout.floating and a.weights[name].layout.numel == 1
            if is_counter or difference.relation == "shape":  # A port may pad a table, or keep a longer mask.
                continue
            if self._tolerance and self._tolerance.allows(deviation):
                continue
            pair = _weight_pair(difference, class_name)
            pair.max_abs, pair.relative = deviation.figures
            self.diverging.append(_Row(Match(None, None), pair, deviation, next(self._clock)))
            self.rows.append(self.diverging[-1])

    def notes(self) -> list[str]:
        notes = []
        if self._met_tf32 and any(row.pair.relative for row in self.rows):
            notes.append("The GPU may multiply in TF32, so such calls have the tolerance of float16.")
        if inexact := sum(not row.deviation.exact for row in self.rows):
            notes.append(
                f"{inexact:,} of {len(self.rows):,} pairs could be compared only by their statistics, so a difference "
                "may have been missed. If their tensors were evicted, raise --memory."
            )
        changed = [
            f"{match.a.title} is within the tolerance, but not the same. {evidence.changed_constant}"
            for match, evidence in self._evidence.items()
            if not self.diverging and match.a and evidence.changed_constant
        ]
        return notes + changed[:CONSTANT_NOTE_LIMIT]


def _blank_pair(match: Match) -> Pair:
    call = match.a or match.b
    if call is None or call.module is None:
        return Pair(module="", other="")
    return Pair(
        module=match.a.path if match.a else None,
        other=match.b.path if match.b else None,
        type=call.module.classes[0],
        file=call.file,
        line=call.line,
    )


def _unpaired_row(match: Match) -> _Row:
    a, b = (next(iter(call.outputs()), None) if call else None for call in (match.a, match.b))
    return _Row(match, replace(_blank_pair(match), verdict="unpaired", tensor="out"), Deviation(a, b))


def _weight_pair(difference: WeightDifference, class_name: str) -> Pair:
    path, _, local_name = difference.name.rpartition(".")
    return Pair(
        module=path,
        other=difference.other.rpartition(".")[0],
        type=class_name,
        tensor=local_name,
        verdict="diverges",
        relation=difference.relation,
        note=f"{difference.note} No output of this run shows it.",
    )


def _notes_on_pairing(top: Match) -> list[str]:
    matches, notes = list(top.walk()), []
    if renamed := sum(a.path != b.path for a, b in top.call_pairs()):
        notes.append(f"Paired under other names: {renamed:,} calls. --map OLD=NEW corrects a wrong guess.")
    only_a, only_b = sum(match.b is None for match in matches), sum(match.a is None for match in matches)
    if only_a or only_b:
        notes.append(f"Calls with no partner, which count as their parents' own: {only_a} in A, {only_b} in B.")
    for a, b in top.call_pairs():
        if a.parent is None and len(a.outputs()) != len(b.outputs()):
            counts = f"{len(a.outputs())} tensors in A and {len(b.outputs())} in B"
            notes.append(f"{a.title} returns {counts}. The extra ones were not compared.")
    return notes


def _why_no_gradients(a: Recording, b: Recording) -> str:
    passes = [[each for each in recording.passes if each.done and not each.adhoc] for recording in (a, b)]
    if lacking := [side for side, found in zip("AB", passes) if not found]:
        return f"Gradients were not compared: there is no finished backward pass in {' or '.join(lacking)}."
    first, second = passes[0][-1], passes[1][-1]
    if first.guessed != second.guessed:
        return f"Gradients were not compared: only {'B' if first.guessed else 'A'} has a loss (see --loss)."
    if first.guessed and len(first.seeds) != len(second.seeds):
        return "Gradients were not compared: backward started from other outputs on each side (see --loss)."
    return ""
