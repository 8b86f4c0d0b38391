"""`--ignore KIND[:PATTERN]`."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from tdebug.protocol.views import Finding

_WRAPPERS = re.compile(r"^module\.|_orig_mod\.")  # What DDP and `torch.compile` add to a path.


def ignored(finding: Finding, ignore: Sequence[str]) -> bool:
    """PATTERN is a module path, a glob or a class name."""
    for rule in ignore:
        kind, colon, pattern = rule.partition(":")
        if kind == finding.kind and (not colon or _matches(pattern, finding)):
            return True
    return False


def _matches(pattern: str, finding: Finding) -> bool:
    root, slash, rest = pattern.partition("/")
    if slash and not fnmatchcase(finding.root or "", root):
        return False
    pattern = rest if slash else pattern
    candidates = [] if finding.module is None else [finding.module, _WRAPPERS.sub("", finding.module), *finding.classes]
    return any(name == pattern or fnmatchcase(name, pattern) for name in candidates)
