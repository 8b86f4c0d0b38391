"""The patterns with which a user names modules and lines."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from tdebug.recording.log import ModuleInfo

_WRAPPER_PARTS = re.compile(r"^module(\.|$)|(?<![^.])_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)(\.|$)")
_FILE_LINE = re.compile(r"(.*):(\d+)")


def matches(pattern: str, module: ModuleInfo) -> bool:
    return matches_names(pattern, module.root, module.path, module.classes)


def matches_names(pattern: str, root: str, path: str, classes: Sequence[str]) -> bool:
    """By path, glob or class, after an optional `ROOT/`. A path may leave out what DDP and `torch.compile` add."""
    wanted_root, slash, rest = pattern.partition("/")
    if slash:
        if not fnmatchcase(root, wanted_root):
            return False
        pattern = rest
    if pattern in (path, *classes) or fnmatchcase(path, pattern):
        return True
    unwrapped = _WRAPPER_PARTS.sub("", path)
    if unwrapped and not unwrapped.endswith(".") and fnmatchcase(unwrapped, pattern):
        return True
    return "*" in pattern and bool(classes) and fnmatchcase(classes[0], pattern)


def file_line(pattern: str) -> tuple[str, int] | None:
    found = _FILE_LINE.fullmatch(pattern)
    return (found[1], int(found[2])) if found else None


def is_file(named: str, file: str | None) -> bool:
    named = os.path.normpath(named)
    return file is not None and (file.endswith(os.sep + named) or os.path.abspath(named) == os.path.abspath(file))
