"""Whether an event is the end of a move, or the place of a breakpoint. Nothing here has state."""

from dataclasses import dataclass

from tdebug.protocol.requests import Move
from tdebug.protocol.views import Breakpoint
from tdebug.recording.log import Call, Event
from tdebug.recording.patterns import file_line, is_file, matches


@dataclass(frozen=True)
class Goal:
    move: Move
    depth: int = 0
    pattern: str = ""


def goal_from(move: Move, pattern: str, event: Event | None, call: Call | None) -> Goal:
    """What a move means from the place where the program stands."""
    if event is None or call is None:
        return Goal(move, 0, pattern)
    still_running = call.kind == "module" and (event.when == "before" or event.node is not None)
    return Goal(move, call.depth - (move == "finish" and not still_running), pattern)


def reached(goal: Goal, event: Event, call: Call) -> bool:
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


def applies(breakpoint: Breakpoint, event: Event, call: Call) -> bool:
    """Whether this is the breakpoint's place, whatever its condition."""
    if not breakpoint.enabled or breakpoint.phase != event.phase:
        return False
    if place := file_line(breakpoint.pattern):
        when = breakpoint.when if event.phase == "forward" else "after"
        return event.starts_line and event.when == when and call.line == place[1] and is_file(place[0], call.file)
    if call.kind != "module" or event.node is not None or call.module is None:
        return False
    return breakpoint.when == event.when and matches(breakpoint.pattern, call.module)
