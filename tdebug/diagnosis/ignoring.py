"""`--ignore KIND[:PATTERN]`."""

from collections.abc import Sequence

from tdebug.protocol.views import Finding
from tdebug.recording.patterns import matches_names


def ignored(finding: Finding, ignore: Sequence[str]) -> bool:
    """PATTERN is a module path, a glob or a class name."""
    for rule in ignore:
        kind, colon, pattern = rule.partition(":")
        if kind == finding.kind and (not colon or _matches(pattern, finding)):
            return True
    return False


def _matches(pattern: str, finding: Finding) -> bool:
    return finding.module is not None and matches_names(pattern, finding.root or "", finding.module, finding.classes)
