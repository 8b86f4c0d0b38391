"""Joins the findings about the training loop with those about one recording."""

from collections.abc import Sequence

from msgspec.structs import replace

from tdebug.diagnosis.rules import LOOP_RULES
from tdebug.protocol.views import SEVERITIES, Diagnosis, Finding, SkippedCheck

_RULE_OF = {rule.kind: rule for rule in LOOP_RULES}
_PRECEDENCE = {rule.kind: place for place, rule in enumerate(LOOP_RULES)}


def with_loop_findings(diagnosis: Diagnosis, found: Sequence[Finding], updates: int | None) -> Diagnosis:
    """`updates` is how many optimizer steps were watched, or None if watching is off."""
    checked, skipped = list(diagnosis.checked), list(diagnosis.skipped)
    kinds = {finding.kind for finding in found}
    for rule in LOOP_RULES:
        if rule.kind in kinds or (updates is not None and updates >= rule.updates):
            checked.append(rule.kind)
        else:
            too_few = f"too few optimizer steps have run: {updates}"
            skipped.append(SkippedCheck(rule.kind, "--watch is off" if updates is None else too_few))
    return Diagnosis(fold([*found, *diagnosis.findings]), checked, skipped)


def fold(findings: Sequence[Finding]) -> list[Finding]:
    """The most severe first, each root cause with its consequences under it. The given records are not changed."""
    kept: list[Finding] = []
    for finding in sorted(findings, key=lambda finding: _PRECEDENCE.get(finding.kind, len(_PRECEDENCE))):
        if cause := next((cause for cause in kept if _explains(cause, finding)), None):
            cause.consequences += [replace(finding, consequences=[]), *finding.consequences]
        else:
            kept.append(replace(finding, consequences=list(finding.consequences)))
    return sorted(kept, key=lambda top: min(SEVERITIES.index(each.severity) for each in [top, *top.consequences]))


def _explains(top: Finding, finding: Finding) -> bool:
    return any(
        cause.severity != "note" and cause.step <= finding.step and finding.kind in _RULE_OF[cause.kind].causes
        for cause in [top, *top.consequences]
        if cause.kind in _RULE_OF
    )
