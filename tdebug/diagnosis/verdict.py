"""Runs every check, and puts the root cause first with its consequences under it."""

from collections.abc import Sequence

from tdebug.diagnosis.backward import trace_gradient
from tdebug.diagnosis.broadcasts import silent_broadcasts
from tdebug.diagnosis.cuts import cut_gradients
from tdebug.diagnosis.dead import dead_units
from tdebug.diagnosis.dropout import dropout_in_eval
from tdebug.diagnosis.export import export_arguments, export_branches
from tdebug.diagnosis.failures import explain_failure, nonfinite_behind_failure
from tdebug.diagnosis.ignoring import ignored
from tdebug.diagnosis.magnitudes import gradient_magnitudes
from tdebug.diagnosis.mixing import batch_mixing
from tdebug.diagnosis.nonfinite import trace_nonfinite
from tdebug.diagnosis.registration import unregistered_modules, unused_modules
from tdebug.diagnosis.reruns import Rerun, repeatable
from tdebug.diagnosis.softmaxes import degenerate_softmaxes, double_softmaxes
from tdebug.diagnosis.survey import Survey
from tdebug.protocol.views import Diagnosis, Finding
from tdebug.recording.log import Recording

# In order of precedence, each kind with those that it can cause.
CAUSES = {
    "nonfinite-forward": ("nonfinite-backward", "exploding-gradient", "vanishing-gradient"),
    "exception": (),
    "nonfinite-backward": ("exploding-gradient", "vanishing-gradient"),
    "unregistered-module": (),
    "silent-broadcast": ("silent-broadcast", "batch-mixing"),
    "degenerate-softmax": ("vanishing-gradient",),
    "double-softmax": (),
    "no-gradient": (),
    "batch-mixing": (),
    "dropout-in-eval": (),
    "dead-units": ("dead-units", "vanishing-gradient"),
    "exploding-gradient": (),
    "vanishing-gradient": (),
    "unused-module": (),
    "export-branch": (),
    "export-argument": (),
}
_SEVERITIES = ("error", "warning", "note")
_CHECKS = (
    unregistered_modules, unused_modules, silent_broadcasts, degenerate_softmaxes, double_softmaxes, cut_gradients,
    dropout_in_eval, dead_units, gradient_magnitudes,
)  # fmt: skip


def diagnose(recording: Recording, reruns: Sequence[Rerun], export: bool, ignore: Sequence[str]) -> Diagnosis:
    survey = Survey(recording)
    found = [*_errors(survey, ignore), *(finding for check in _CHECKS for finding in check(survey))]
    safe = repeatable(survey, reruns)
    for rerun in safe:
        found += batch_mixing(survey, rerun) if "batch-mixing" not in ignore else []
        found += export_branches(survey, rerun, export) if "export-branch" not in ignore else []
    found += export_arguments(survey, safe, export)
    kinds = list(CAUSES)
    found.sort(key=lambda finding: (_SEVERITIES.index(finding.severity), kinds.index(finding.kind)))
    kept = [finding for finding in _fold(survey, found) if not ignored(finding, ignore)]
    for finding in kept:
        finding.consequences = [other for other in finding.consequences if not ignored(other, ignore)]
    return Diagnosis(_distinct(kept), [kind for kind in kinds if kind not in ignore])


def _errors(survey: Survey, ignore: Sequence[str]) -> list[Finding]:
    recording = survey.recording
    results = [value for root in survey.roots if not root.name for value in root.outputs()]
    traced = (trace_nonfinite(recording, value) for value in [*results, *survey.losses])
    forward = next(filter(None, traced), None)  # Once one result is spoilt, so is all that follows.
    passes = (this for this in survey.passes if this.done and not survey.scaled(this))
    backward = next(filter(None, (trace_gradient(recording, this) for this in passes)), None)
    if forward and backward:
        backward.message = next((line for line in backward.details if line.startswith("It reaches")), backward.message)
    found = [finding for finding in (forward, backward) if finding]
    if recording.failure is not None:
        failure, cause = explain_failure(recording), nonfinite_behind_failure(recording)
        if cause is None or ignored(cause, ignore):
            return [*found, failure]
        cause.consequences.append(failure)
        return [cause, *(finding for finding in found if finding.call != cause.call)]
    return found


def _fold(survey: Survey, ordered: list[Finding]) -> list[Finding]:
    causes: dict[str, Finding] = {}  # For each kind, the first finding that can explain it.
    downstream: dict[int, set[int]] = {}
    kept = []
    for finding in ordered:
        cause = causes.get(finding.kind)
        if cause is not None and cause.step <= finding.step:
            if finding.kind in ("silent-broadcast", "batch-mixing", "dead-units"):  # Only what the cause flows into.
                if id(cause) not in downstream:
                    downstream[id(cause)] = _fed_by(survey, cause.call)
                follows = finding.call in downstream[id(cause)]
            else:
                follows = True
            if follows:
                if not any(_same(other, finding) for other in [cause, *cause.consequences]):
                    cause.consequences.append(finding)
                continue
        kept.append(finding)
        for kind in CAUSES[finding.kind] if finding.severity != "note" or survey.recording.guessed_inputs else ():
            causes.setdefault(kind, finding)
    return kept


def _fed_by(survey: Survey, start: int | None) -> set[int]:
    reached = set() if start is None else {start}
    for op in survey.ops:
        if any(value.producer in reached for value in survey.reads[op.id]):
            reached.add(op.id)
    return reached


def _place(finding: Finding) -> tuple[object, ...]:
    return finding.kind, finding.file, finding.line


def _same(a: Finding, b: Finding) -> bool:
    return _place(a) == _place(b) and a.module == b.module


def _distinct(findings: list[Finding]) -> list[Finding]:
    """One line that runs in every block or step is one fault."""
    first: dict[tuple[object, ...], Finding] = {}
    for finding in findings:
        several_to_a_line = finding.kind.startswith("export") or finding.kind in ("unused-module", "dead-units")
        first.setdefault((*_place(finding), finding.message if several_to_a_line else ""), finding)
    return list(first.values())
