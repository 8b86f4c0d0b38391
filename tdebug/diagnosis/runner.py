"""Runs every rule, and puts the root cause first with its consequences under it."""

import time
from collections.abc import Callable, Sequence

from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.experiments.rerun import Rerun
from tdebug.diagnosis.ignoring import ignored
from tdebug.diagnosis.messages import error_text, listing
from tdebug.diagnosis.rule import Context, Needs, Rule
from tdebug.diagnosis.rules import EXPORT_RULES, RULES
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import SEVERITIES, Diagnosis, Finding, SkippedCheck
from tdebug.recording.log import Call, Recording
from tdebug.tensors import devices

SLOW_SECONDS = 0.2
_RULE_OF = {rule.kind: rule for rule in RULES}


def diagnose(
    recording: Recording,
    reruns: Sequence[Rerun],
    export: bool,
    ignore: Sequence[str],
    training: bool = False,
    report: Callable[[str], None] = lambda activity: None,
) -> Diagnosis:
    """`training` leaves out the notes about export. Once it is slow, `report` is told what is being done."""
    context = Context(DataflowIndex(recording), reruns, export, ignore)
    checked, skipped, start = [], [], time.monotonic()
    for number, rule in enumerate(RULES, 1):
        if rule.needs is Needs.RERUNS and time.monotonic() - start > SLOW_SECONDS:
            report(f"checking {rule.kind} ({number} of {len(RULES)})")
        if training and not export and rule in EXPORT_RULES:
            continue
        if reason := _run(rule, context):
            skipped.append(SkippedCheck(rule.kind, reason))
        else:
            checked.append(rule.kind)
    if time.monotonic() - start > SLOW_SECONDS:
        report("")
    ordered = sorted(context.found, key=lambda finding: _rank(recording, finding))
    kept = [finding for finding in _fold(context, ordered) if not ignored(finding, ignore)]
    for finding in kept:
        finding.consequences = [other for other in finding.consequences if not ignored(other, ignore)]
    return Diagnosis(_distinct(kept), checked, skipped)


def _run(rule: Rule, context: Context) -> str:
    """Collect a rule's findings. Returns why it could not look to the end, or nothing if it did."""
    is_ignored, reason = rule.kind in context.ignore, ""
    # An ignored rule still runs if that is cheap, so that its consequences are silenced with it.
    if not (is_ignored and rule.needs is Needs.RERUNS):
        try:
            for finding in rule.check(context):
                context.found.append(finding)
        except Refusal as error:
            reason = str(error)
        except Exception as error:  # noqa: BLE001 - the other rules must stand, and the report names this error.
            return _describe_crash(error)
    return "it is ignored" if is_ignored else _lacking(context.index, rule.needs) or reason


def _describe_crash(error: Exception) -> str:
    if devices.is_out_of_memory(error):
        return "there was not enough free memory"
    return f"the check itself failed with {error_text(type(error).__name__, str(error))}"


def _lacking(index: DataflowIndex, needs: Needs) -> str:
    """What the recording lacks of what a rule needs."""
    recording = index.recording
    if needs is Needs.FAILURE:
        return ""
    if any(root.error for root in index.roots) or (recording.failure and not index.passes):
        return "the run failed before its end"
    if not recording.calls or not all(root.done for root in index.roots):
        return "the forward pass has not finished"
    if recording.dropped:
        return "the oldest calls are no longer in the recording"
    if needs is Needs.RESULTS:
        return ""
    if not (hiding := [call for call in index.modules if _hides_ops(call)]):
        return ""
    names = listing(list({call.title: None for call in hiding}))
    if all(call.incomplete for call in hiding):
        return f"the ops inside {names} were not recorded: tdebug run --check, or --record, looks at them"
    return f"the ops inside {names} were not recorded (see --record and --eager)"


def _hides_ops(call: Call) -> bool:
    """Torch's own fused layers are opaque too, but hold none of the user's code."""
    is_fused_layer = call.parent is not None and call.module is not None and call.module.builtin
    return call.opaque and call.repeat is None and not is_fused_layer


def _rank(recording: Recording, finding: Finding) -> tuple[bool, int, int]:
    """A device that has failed or is full comes first, as nothing else that is found explains it."""
    is_device_failure = finding.kind == "exception" and bool(recording.failure and recording.failure.cause)
    return not is_device_failure, SEVERITIES.index(finding.severity), RULES.index(_RULE_OF[finding.kind])


def _fold(context: Context, ordered: list[Finding]) -> list[Finding]:
    causes: dict[str, Finding] = {}  # For each kind, the first finding that can explain it.
    kept = []
    for finding in ordered:
        rule, cause = _RULE_OF[finding.kind], causes.get(finding.kind)
        if cause is not None and cause.step <= finding.step and rule.follows(context, cause, finding):
            if not any(_same(other, finding) for other in [cause, *cause.consequences]):
                cause.consequences.append(finding)
            continue
        kept.append(finding)
        if finding.severity != "note" or context.recording.guessed_inputs:
            for kind in rule.causes:
                causes.setdefault(kind, finding)
    return kept


def _place(finding: Finding) -> tuple[object, ...]:
    return finding.kind, finding.file, finding.line


def _same(a: Finding, b: Finding) -> bool:
    return _place(a) == _place(b) and a.module == b.module


def _distinct(findings: list[Finding]) -> list[Finding]:
    """One line that runs in every block or step is one fault."""
    first: dict[tuple[object, ...], Finding] = {}
    for finding in findings:
        message = finding.message if _RULE_OF[finding.kind].several_per_line else ""
        first.setdefault((*_place(finding), message), finding)
    return list(first.values())
