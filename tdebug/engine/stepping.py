"""When to stop: a pure function of an event, the move in progress and the breakpoints."""

import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from tdebug.protocol.requests import Move
from tdebug.protocol.views import Breakpoint

if TYPE_CHECKING:
    from tdebug.recording.log import Call, Event, ModuleInfo

_WRAPPER_PARTS = re.compile(r"^module(\.|$)|(?<![^.])_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)(\.|$)")
_FILE_LINE = re.compile(r"(.*):(\d+)")


@dataclass(frozen=True)
class Goal:
    move: Move
    depth: int = 0
    pattern: str = ""


def goal_from(move: Move, pattern: str, event: "Event | None", call: "Call | None") -> Goal:
    """What a move means from the place where the program stands."""
    if event is None or call is None:
        return Goal(move, 0, pattern)
    still_running = call.kind == "module" and (event.when == "before" or event.node is not None)
    return Goal(move, call.depth - (move == "finish" and not still_running), pattern)


def reached(goal: Goal, event: "Event", call: "Call") -> bool:
    if call.kind != "module" or event.node is not None:
        return goal.move == "stepi" and event.when == "after"
    if goal.move == "backward":
        return event.phase == "backward"
    if goal.move == "step":
        return True
    if event.when == "before":
        return False
    if goal.move in ("next", "finish"):
        return call.depth <= goal.depth
    if goal.move == "layer":
        return call.leaf
    if goal.move == "stepi":  # A fused or compiled module has no ops to stop at.
        return event.phase == "forward" and not call.children
    return goal.move == "until" and call.module is not None and matches(goal.pattern, call.module)


def matches(pattern: str, module: "ModuleInfo") -> bool:
    """By path, glob or class. A path may leave out what DDP and `torch.compile` add."""
    root, slash, rest = pattern.partition("/")
    if slash:
        if not fnmatchcase(module.root, root):
            return False
        pattern = rest
    if pattern in (module.path, *module.classes) or fnmatchcase(module.path, pattern):
        return True
    unwrapped = _WRAPPER_PARTS.sub("", module.path)
    return (
        bool(unwrapped)
        and not unwrapped.endswith(".")
        and fnmatchcase(unwrapped, pattern)
        or ("*" in pattern and fnmatchcase(module.classes[0], pattern))
    )


def file_line(pattern: str) -> tuple[str, int] | None:
    found = _FILE_LINE.fullmatch(pattern)
    return (found[1], int(found[2])) if found else None


def is_file(named: str, file: str | None) -> bool:
    named = os.path.normpath(named)
    return file is not None and (file.endswith(os.sep + named) or os.path.abspath(named) == os.path.abspath(file))


def applies(breakpoint: Breakpoint, event: "Event", call: "Call") -> bool:
    """Whether this is the breakpoint's place, whatever its condition."""
    if not breakpoint.enabled or breakpoint.phase != event.phase:
        return False
    if place := file_line(breakpoint.pattern):
        when = breakpoint.when if event.phase == "forward" else "after"
        return event.starts_line and event.when == when and call.line == place[1] and is_file(place[0], call.file)
    on_module = call.kind == "module" and event.node is None and call.module is not None
    return on_module and breakpoint.when == event.when and matches(breakpoint.pattern, call.module)  # type: ignore[arg-type]
